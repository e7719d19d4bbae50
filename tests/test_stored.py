"""Runs and a dataset that version 0.1.0 wrote, in format 1. They must open whole in every later version."""

import shutil

import pytest
from support import ROOT, train

from canter import Run
from canter.cli import main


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
