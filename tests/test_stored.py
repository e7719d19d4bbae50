"""Runs, an export and a dataset that version 0.1.0 wrote, in format 1. They must open whole in every later version."""

import shutil
from dataclasses import asdict

import numpy as np
import pytest
import yaml
from support import ROOT, train

from canter import Run, load_policy
from canter.buffers.dataset_config import DatasetConfig
from canter.cfgs.resolve import from_dict
from canter.cli import main
from canter.cluster.sweep import Job
from canter.reports.grouping import entries
from canter.runs.replays import load_replays


@pytest.mark.parametrize("agent", ["sac", "iqrl", "diffusion", "act"])
def test_a_stored_run_scores_as_it_did_and_resumes(tmp_path, capsys, agent):
    stored = shutil.copytree(ROOT / "tests/stored/1", tmp_path / "stored", symlinks=True)
    run = Run(stored / agent)
    before = run.rows()
    main(["eval", str(run.dir), "--episodes", "1", "--seed", "100000"])
    assert float(capsys.readouterr().out.splitlines()[1].split()[1]) == pytest.approx(run.score, abs=0.01)

    offline = [f"dataset.path={stored / 'demos'}", "offline_steps=30"]
    train(run.dir, "resume=true", *(["num_episodes=4"] if agent in ("sac", "iqrl") else offline))
    assert run.rows()[: len(before)] == before
    assert run.checkpoint("last").name == "30"
    assert "Resuming at" in (run.dir / "train.log").read_text()


def test_a_stored_export_acts_as_it_did():
    assert load_policy(ROOT / "tests/stored/1/export")([0.6, 0.8, -1.0]) == pytest.approx(
        [0.30382735], abs=1e-6
    )


def test_a_run_stored_within_an_episode_with_a_full_buffer_goes_on_from_there(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/1/midway", tmp_path / "run", symlinks=True)
    for lengths in [10, 20, 20, 10], [19, 20, 20, 1]:
        episodes = list(load_replays(folder)["online"].episodes())
        assert [len(episode["state"]) - 1 for episode in episodes] == lengths
        for episode in episodes:  # the pendulum's own equations
            (cos, sin, speed), torque = episode["state"].T, episode["action"][:-1, 0]
            expected = (speed[:-1] + 0.05 * (15 * sin[:-1] + 3 * torque)).clip(-8, 8)
            np.testing.assert_allclose(speed[1:], expected, atol=1e-4)
            costs = np.arctan2(sin, cos)[:-1] ** 2 + 0.1 * speed[:-1] ** 2 + 0.001 * torque**2
            np.testing.assert_allclose(episode["reward"][:-1], -costs, atol=1e-4)
        train(folder, "resume=true", "num_steps=101")
    assert "cannot be rebuilt" not in (folder / "train.log").read_text()


@pytest.mark.parametrize("agent", ["sac", "iqrl", "diffusion", "act"])
def test_a_stored_run_and_a_new_one_with_its_settings_are_seeds_of_one_method(tmp_path, agent):
    stored = Run(shutil.copytree(ROOT / "tests/stored/1" / agent, tmp_path / "old", symlinks=True))
    config = asdict(from_dict(stored.config)) | {"seed": 7}
    if agent in ("sac", "iqrl"):
        config["dataset"] = asdict(DatasetConfig())
    new = shutil.copytree(stored.dir, tmp_path / "new", symlinks=True)
    (new / "config.yaml").write_text(yaml.safe_dump({"format_version": 2, **config}))
    runs = entries([Job(stored.dir), Job(new)])
    assert [run.method for run in runs] == [stored.config["agent"]["name"]] * 2
