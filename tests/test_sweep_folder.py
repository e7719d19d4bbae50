"""What a sweep's folder takes along, what it leaves alone, and whose code a retry runs."""

import errno
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from support import ROOT
from sweeps import LUMI, STEERED, holding, project, states, status, sweep  # noqa: F401

from canter.cli import main
from canter.cluster import freezing
from canter.cluster.private_files import is_credential
from canter.cluster.sweep import Sweep

pytestmark = pytest.mark.usefixtures("project")
GIT = shutil.which("git")
MINE = [*STEERED, "env.factory=mine.py:Steered"]


@pytest.fixture
def queued(monkeypatch):
    """Plans a sweep as in a container, where nothing starts."""
    Path("image.sif").touch()
    monkeypatch.setenv("PATH", "")
    return lambda *overrides: sweep(*MINE, *LUMI, "hydra.launcher.container=image.sif", *overrides)


def write(*names, text="plain"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def frozen(factory="mine.py:Steered", included=(), **kwargs):
    """The files that the jobs find beside their code."""
    code = freezing.UserCode(
        Sweep("out/sweep"), {"plugins": [], "env": {"factory": factory, "kwargs": kwargs}}
    )
    freezing.freeze_user_code(code.sweep, [code], included)
    (copy,) = code.copies.values()
    walk = os.walk(copy, followlinks=True)
    return {os.path.relpath(Path(root, name), copy) for root, _, names in walk for name in names}


@pytest.mark.parametrize("git", ["a repository", "no repository", "not installed"])
def test_private_files_stay_behind_unless_they_are_named(git, capsys, monkeypatch):
    write(
        ".gitignore",
        text="\ufefflab.yaml\r\n/dumps/\r\n*.local.*\r\n!shared.local.yaml\r\n*.so\r\nmine.py\r\n",
    )
    write("lib/.gitignore", text="site.py\n")
    private = ["lab.yaml", "dumps/a.csv", "lib/site.py", "meshes/arm.local.json"]
    private += ["Secrets.YAML", "credentials.json", "lib/secrets.py", "deploy/.env", "deploy/robot.pem"]
    private += ["old/config.yaml", "old/metrics.jsonl"]
    plain = [
        "lib/token_encoder.py",
        "lib/fast.so",
        "meshes/secret_door.stl",
        "shared.local.yaml",
        "deploy/a.sh",
    ]
    plain += ["model/special_tokens_map.json", "set.zarr/.zarray"]
    named = ["keys/robot.key", "dumps/calibration.csv", "lib/arm.local.yaml", "weights.local.pt"]
    write(*private, "keys/other.key", text="private")
    write(*plain, *named)
    Path("settings.yaml").symlink_to("Secrets.YAML")
    if git != "no repository":
        subprocess.run([GIT, "init", "-q"], check=True)
    if git == "not installed":
        monkeypatch.setenv("PATH", "")

    found = frozen(included=named[3:], key=named[0], files=[named[1], str(Path(named[2]).absolute())])
    assert found == {"mine.py", ".gitignore", "lib/.gitignore", *plain, *named}
    assert holding("private", "out") == []
    assert re.search(r"Secrets\.YAML, credentials\.json.*hydra\.launcher\.include", capsys.readouterr().out)


def test_git_decides_what_is_ignored_and_code_in_an_ignored_folder_keeps_its_modules():
    write("tracked.xml", "notes.txt", "scratch/arm.py", "scratch/lib/helper.py", "scratch/lab.yaml")
    subprocess.run([GIT, "init", "-q"], check=True)
    write(".git/info/exclude", text="*.xml\nnotes.txt\nscratch\n")
    subprocess.run([GIT, "add", "--force", "tracked.xml"], check=True)
    assert frozen() == {"mine.py", "tracked.xml"}
    assert frozen("scratch/arm.py:Arm") == {"arm.py", "lib/helper.py"}


def test_a_checkout_is_frozen_without_its_private_files(monkeypatch):
    code = ["canter/runs/run.py", "canter/logs/logger.py", "cfgs/secrets.py", "envs/arm.xml"]
    code += [f"{name}/__init__.py" for name in freezing.SOURCE_PACKAGES]
    write(*code, "hydra_plugins/canter_launcher.py")
    private = ["cfgs/lab.yaml", "envs/credentials.json", "envs/credentials.py", "utils/.env"]
    write(*private, "envs/__pycache__/credentials.cpython-311.pyc", text="private")
    write(".gitignore", text="runs/\nlogs/\nlab.yaml\ncredentials.py\n")
    subprocess.run([GIT, "init", "-q"], check=True)
    monkeypatch.setattr("canter.__path__", [str(Path("canter").absolute()), str(Path.cwd())])
    freezing.freeze_canter(Sweep("sweep"))
    assert holding("private") == [] and len(holding("plain")) == len(code) + 1


def test_names_of_credentials():
    private = (
        "hf_token token.txt wandb_api_key.txt client_secret_12.json service-account.json id_ed25519 prod.env"
    )
    plain = "tokenizer.json tokens.txt keypoints.json keyboard.py auth.py author.txt secretary.yaml"
    assert [name for name in f"{private} {plain}".split() if is_credential(Path(name))] == private.split()


def test_a_folder_too_large_to_search_is_left_out(monkeypatch, capsys):
    write("small/a.stl", *(f"large/{number}.png" for number in range(5)))
    Path("loop").mkdir()
    Path("loop/again").symlink_to(Path("loop").absolute())
    monkeypatch.setattr(freezing, "MAX_SEARCHED", 4)
    assert frozen() == {"mine.py", "small/a.stl"} and "large, loop." in capsys.readouterr().out


def test_without_links_small_files_are_copied(monkeypatch, capsys):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    write("meshes/arm.stl", "table.csv")
    write("weights.pt", text="large" * 100)
    monkeypatch.setattr(os, "symlink", refuse)
    monkeypatch.setattr(freezing, "MAX_COPIED_BYTES", 100)
    assert frozen() == {"mine.py", "meshes/arm.stl", "table.csv"} and "weights.pt" in capsys.readouterr().out


def test_credentials_stay_out_of_plans_and_scripts(queued, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "it's 7c1d $pecial")
    fetched = "export WANDB_API_KEY=$(cat key) USE_AUTH=1"
    queued(
        "+env.kwargs.password=typed-4e5f,typed-6a7b",
        "+hydra.job.env_set.HUB=${oc.env:HF_TOKEN}",
        f"hydra.launcher.setup=['export A=${{oc.env:HF_TOKEN}}','{fetched}']",
    )
    assert holding("7c1d $pecial") == holding("typed-") == [] and "typed-" not in capsys.readouterr().out
    assert len({row["settings"]["+env.kwargs.password"] for row in status()}) == 2
    (script,) = Path("sweep/launches").glob("*.sh")
    first, second = re.search(r"# setup\n(.*)\n(.*)", script.read_text()).groups()
    shown = subprocess.check_output(["/bin/bash", "-c", f'{first}; echo "$A"'], text=True)
    assert (shown.strip(), second) == (os.environ["HF_TOKEN"], fetched)


@pytest.mark.parametrize(
    "override",
    [
        "hydra.launcher.srun_args=['--export=ALL,A=${oc.env:MY_TOKEN}']",
        "hydra.launcher.comment=${oc.env:MY_TOKEN}",
        "hydra.launcher.setup=['export WANDB_API_KEY=0123456789abcdef']",
        "hydra.sweep.subdir=${env.kwargs.token}",
    ],
)
def test_a_credential_that_would_be_written_is_refused(override, queued, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "open-sesame-42")
    with pytest.raises(SystemExit, match="a credential") as stop:
        queued("+env.kwargs.token=${oc.env:MY_TOKEN}", override)
    assert not Path("sweep").exists() and "sesame" not in str(stop.value)


@pytest.mark.parametrize(
    "name", ["multirun.yaml", ".code/a.py", "0/error.txt", "0/job.json", "0/status.json"]
)
def test_the_users_files_are_never_replaced(name, queued):
    write(f"sweep/{name}", text="mine")
    with pytest.raises(SystemExit, match="would overwrite"):
        queued()
    assert {path: path.read_text() for path in Path("sweep").rglob("*") if path.is_file()} == {
        Path("sweep", name): "mine"
    }


def test_a_retry_runs_only_the_users_own_code(queued, monkeypatch, tmp_path, capsys):
    queued("seed=1,2")
    shutil.copytree("sweep", "copy")  # as from a zip
    shutil.rmtree("copy/1")
    write("copy/0/status.json", text="")
    main(["retry", "copy"])
    (script,) = Path("copy/launches").glob("2-*.sh")
    assert "/sweep/" not in script.read_text() + Path("copy/0/job.json").read_text().replace("sweep/0", "")

    def assert_refused():
        before = sorted(Path("sweep/launches").glob("*.*[!k]"))
        with pytest.raises(SystemExit, match=r"someone else's sweep.*--trust"):
            main(["retry", "sweep"])
        assert sorted(Path("sweep/launches").glob("*.*[!k]")) == before

    (launch,), (code,) = Path("sweep/launches").glob("*.json"), Path("sweep/.code").glob("user-*/mine.py")
    for path, old, new in [
        (code, "COST = 1.0", "COST = 2.0"),
        (Path("sweep/.code/__main__.py"), "main()", "print()"),
        (launch, "module use", "touch here; module use"),
        (Path("sweep/1/job.json"), '"plugins": []', '"plugins": ["other"]'),
        (Path("sweep/sweep.json"), '"python": "', '"python": "/other'),
    ]:
        text = path.read_text()
        path.write_text(text.replace(old, new))
        assert_refused()
        path.write_text(text)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    assert_refused()
    main(["retry", "sweep", "--trust", "hydra.launcher.timeout_min=60"])
    main(["retry", "sweep"])
    assert len(list(Path("sweep/launches").glob("*.sh"))) == 3


# Stands in for the code that a sweep of format 1 froze, which refuses any newer file.
OLD_WORKER = """
import json, pathlib, sys
folder = pathlib.Path(sys.argv[1])
files = [*folder.glob("[js][ot]*.json"), *folder.parent.glob("*.json"), *folder.parent.glob("launches/*.json")]
assert len(files) == 5 and {json.loads(file.read_text())["format_version"] for file in files} == {1}
status = json.loads((folder / "status.json").read_text())
(folder / "status.json").write_text(json.dumps(status | {"state": "finished"}))
"""


@pytest.mark.parametrize("is_own", [True, False])
def test_a_sweep_of_format_1_opens_and_finishes(is_own, monkeypatch, capsys):
    shutil.copytree(ROOT / "tests/stored/1/sweep", "sweep")
    write("sweep/.code/canter/__init__.py", text="")
    write("sweep/.code/canter/cluster/worker.py", text=OLD_WORKER)
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)
    for file in Path("sweep").glob("*/job.json"):
        file.write_text(file.read_text().replace("/home/ada/project", json.dumps(str(Path.cwd()))[1:-1]))
    for file in Path("sweep").glob("*/status.json"):  # an archive is unpacked some time after it was written
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"updated": time.time() - 600 * (not is_own)})
        )
    found = [(row["state"], row["progress"] and row["progress"]["done"]) for row in status()]
    assert found == [("finished", 100), ("failed", 49), ("failed", None)]
    if not is_own:
        with pytest.raises(SystemExit, match="--trust"):
            main(["retry", "sweep"])
        main(["report", "sweep"])
        assert "seed 42 failed with 40 steps, short of 100" in Path("sweep/report/index.html").read_text()
    main(["retry", "sweep", *["--trust"] * (not is_own)])
    assert states() == ["finished"] * 3
