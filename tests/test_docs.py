"""The generated page is current, the docs' links lead somewhere, and their commands run."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import data_makers
import h5py
import numpy as np
import pytest
import zarr
from made_runs import make_run
from support import REACH, ROOT, SHORT, TINY, start, train

from canter import Run
from canter.cfgs.help import reference_page
from canter.cli import main

PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# Installing, benchmarks, launchers (see test_distributed.py), and what needs a robot or a second machine.
NOT_HERE = r"^(make|pip|scp|accelerate|torchrun) |benchmarks/|pytest|arm\.py|gpu-box|actor RUN"
SMALL = ["debug=true", "device=cpu", "compile=false", "agent.batch_size=16", "valid_samples=16"]
SMALL += ["max_episode_steps=4", "num_eval_episodes=1"]


def test_the_configuration_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == reference_page(), "run `make docs`"


def test_links_lead_to_files_and_headings():
    for page in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], page


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    lines = [re.sub(r"\[--[^]]*]", "", line) for line in lines if not re.search(NOT_HERE, line)]
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def pusht(path):
    group, rng = zarr.open_group(path, mode="w"), np.random.default_rng(0)
    for key, size in ("state", 5), ("action", 2):
        group.create_array(f"data/{key}", data=rng.uniform(0, 256, (12, size)).astype(np.float32))
    group.create_array("meta/episode_ends", data=np.array([6, 12]))


def lift(path):
    controller = {"type": "OSC_POSE", "kp": 150, "interpolation": None, "ramp_ratio": 0.2}
    kwargs = {"robots": ["Panda"], "control_freq": 20, "controller_configs": controller}
    sizes = {"robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2, "object": 10}
    with h5py.File(path, "w") as file:
        rng, demo = np.random.default_rng(0), file.create_group("data/demo_0")
        file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": kwargs})
        demo["actions"] = rng.uniform(-1, 1, (5, 7))
        for key, size in sizes.items():
            demo[f"obs/{key}"] = rng.random((5, size))


def a_run(path):
    train(path, *TINY["sac"], *REACH, *SHORT, "num_episodes=3")


def a_sweep(path):
    for seed in 1, 2:
        make_run(path / str(seed), [100 * seed, 300], "agent=sac", seed=seed)


STAND_INS = {
    **dict.fromkeys(["RUN", "output/mine"], a_run),
    **dict.fromkeys(["PATH", "DIR", "/data/my_robot"], data_makers.aloha),
    **dict.fromkeys(["lift.hdf5", "/data/lift.hdf5"], lift),
    **dict.fromkeys(["/data/droid", "/data/droid_100"], lambda path: data_makers.rlds(path, droid=True)),
    **dict.fromkeys(["output/sweeps/dogs", "output/my-run"], a_sweep),
    "/data/lab": data_makers.droid_hdf5,
    "pusht_cchi_v7_replay.zarr": pusht,
    "published.csv": lambda path: path.write_text(
        "method,task,env_step,mean_return\nTD-MPC2,dog-run,1000,5\nBRO,dog-run,1000,6\n"
    ),
}


def at_small_size(words, number):
    """The same command on small data, with short episodes, a free port and no hardware."""
    words = ["train", *words[2:]] if words[:2] == ["python", "train.py"] else words[1:]
    for index, word in enumerate(words):
        key, equals, value = word.rpartition("=")
        if value in STAND_INS:
            if not (path := Path(value.lstrip("/"))).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                STAND_INS[value](path)
            value = str(path)
        elif words[index - 1] == "--episodes" or key == "eval_workers":
            value = "2" if key != "eval_workers" else "0"
        elif key in ("num_episodes", "num_steps", "random_steps", "offline_steps"):
            value = {"num_steps": "24", "random_steps": "8"}.get(key, "4")
        value = {"OUT": f"out{number}", "gamepad": "scripted", "50051": "0"}.get(value, value)
        words[index] = key + equals + value.replace("examples/", f"{ROOT}/examples/")
    if words[0] == "train" and "resume=true" not in words and "--help" not in words:
        words += SMALL
    return [*words, "--episodes", "1"] if words[0] == "record" else words


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if commands(page)])
@mock.patch("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)
def test_the_commands_run(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for file, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGES[name].read_text(), re.DOTALL):
        Path(file).write_text(source)
    learner = None
    for number, typed in enumerate(commands(PAGES[name])):
        words = at_small_size(typed, number)
        if typed[1].startswith("examples/"):
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(words[0])
        elif "-m" in words:  # checks every job's config; test_sweep.py and test_slurm.py run sweeps
            with pytest.raises(SystemExit, match=r"^0$"):
                slurm = ["hydra/launcher=slurm"] * (name == "clusters" and "launcher=" not in str(words))
                main([*words, *slurm, "hydra.launcher.dry_run=true"])
        elif "learner.listen=0" in words:
            learner = start(*words)
        else:
            main(words)
            assert learner is None or learner.wait() == 0, learner.stdout.read()
        assert words[0] in ("actor", "record") or learner or capsys.readouterr().out, typed
    for path in tmp_path.rglob("checkpoints"):
        run = Run(path.parent)
        assert run.status["state"] == "finished"
        assert int(run.checkpoint("last").name) > 0
