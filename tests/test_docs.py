"""The generated page is current, and the docs' links lead somewhere."""

import re

from support import ROOT

from canter.cfgs.help import reference_page


def test_the_configuration_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == reference_page(), "run `make docs`"


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
