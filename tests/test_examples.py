import json

import nbformat
from nbclient import NotebookClient
from support import ROOT, assert_same_weights, start, train

from canter import Run

TD3 = [
    f"plugins=['{ROOT}/examples/td3.py']",
    "agent=td3",
    "env=puck",
    "agent.width=32",
    "agent.batch_size=64",
]
TD3 += ["agent.gamma=0.8", "random_steps=300", "eval_every_steps=1000"]


def test_an_outside_agent_learns_resumes_and_is_scored_from_its_folder_alone(tmp_path):
    whole = train(tmp_path / "whole", *TD3, "num_steps=1000")
    assert whole.score == 1
    train(tmp_path / "parts", *TD3, "num_steps=950")
    resuming = start("train", "run_dir=parts", "resume=true", "num_steps=1000", cwd=tmp_path)
    assert resuming.wait() == 0, resuming.stdout.read()
    assert_same_weights(whole.dir, tmp_path / "parts")
    output = start("eval", whole.dir, "--json", cwd=tmp_path).communicate()[0]
    assert json.loads(output[output.index("{") :])["episodic_success"] >= 0.9


def test_the_notebook_survives_an_interrupt(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    notebook.cells[1].source += """
cfg.num_episodes, cfg.random_episodes, cfg.max_episode_steps, cfg.num_eval_episodes = 24, 2, 40, 1

import os, signal, threading, time

def press_stop():
    while not os.path.exists("output/notebook/checkpoints/last"):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)

threading.Thread(target=press_stop).start()
"""
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("Stopped:" in output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    run = Run(tmp_path / "output/notebook")
    assert (run.status["attempts"], run.rows()[-1]["update"]) == (2, 300)
    shown = sum("<video" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert shown == 1 or "Videos are skipped" in (run.dir / "train.log").read_text()


def test_an_outside_agent_sweeps_and_learns_from_an_actor(tmp_path):
    short = [*TD3, "num_steps=400", "num_eval_episodes=1", "threads=1"]
    sweep = start(
        "train", "-m", *short, "seed=1,2", "hydra/launcher=local", "hydra.sweep.dir=s", cwd=tmp_path
    )
    assert sweep.wait() == 0, sweep.stdout.read()
    assert [Run(tmp_path / "s" / job).checkpoint("last").name for job in "01"] == ["100", "100"]

    run = train(
        tmp_path / "served",
        *short,
        "num_steps=1500",
        "learner.local_actors=1",
        *(
            "learner.publish_every_seconds=0.05",
            "learner.max_lead=30",
        ),  # so that it plays what was just learnt
        *("num_eval_episodes=10", "agent.gamma=0.5", "random_steps=600"),
    )
    assert run.rows("learner/")[-1]["update"] >= 900
    assert run.score >= 0.8
