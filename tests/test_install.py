"""An installed canter trains with an actor from another folder, also one with accents or a `utils.py`."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from itertools import chain

from packaging.requirements import Requirement
from support import ROOT

from canter import Run


def test_an_install_from_a_git_url_trains_elsewhere(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "my sité", tmp_path / "my wörk"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "output", "tests"))
    commit = (
        "git init -q && git add -A && git -c user.name=test -c user.email=test@example.com commit -qm test"
    )
    subprocess.run(commit, shell=True, cwd=source, check=True)
    # pip builds the wheel from the clone, and installs that.
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, f"git+{source.as_uri()}"], check=True)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} <= {
        "bin",
        "canter",
        "hydra_plugins",
    }

    work.mkdir()
    for name in ("utils", "envs", "agents", "cfgs", "buffers"):
        (work / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    command = [sys.executable, site / "bin/canter", "train", "recipe=demo", "debug=true", "run_dir=run"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(work), str(site)])}
    subprocess.run(command, cwd=work, env=environment, check=True)
    run = Run(work / "run")
    assert run.rows("eval/")[-1]["update"] == 16
    assert run.status["git_commit"] is None  # so it was the installed copy that ran
    subprocess.run(
        [*command[:-1], "run_dir=served", "learner.local_actors=1"], cwd=work, env=environment, check=True
    )
    assert Run(work / "served").rows("eval/")[-1]["update"] >= 16  # an actor may run ahead of the budget


def test_the_pins_are_in_the_declared_ranges_and_every_extra_has_a_check():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE))
    extras = project["optional-dependencies"]
    for needed in map(Requirement, chain(project["dependencies"], *extras.values())):
        assert pins.get(needed.name, metadata.version(needed.name)) in needed.specifier, needed
    assert set(runpy.run_path(str(ROOT / ".ci/compat.py"))["USES"]) == {"core", *extras}


def test_imports_run_one_way():
    layers = {"utils": set(), "agents": {"utils"}, "envs": {"utils"}, "buffers": {"utils"}}
    layers["cfgs"] = set(layers)
    for layer, allowed in layers.items():
        for path in (ROOT / layer).rglob("*.py"):
            imported = set(
                re.findall(r"^\s*(?:from|import) canter\b\.?(\w*)", path.read_text(), re.MULTILINE)
            )
            assert imported <= {layer, *allowed}, path
            assert layer == "cfgs" or not re.search(
                r"^\s*(from|import) (hydra|omegaconf)", path.read_text(), re.MULTILINE
            ), path
