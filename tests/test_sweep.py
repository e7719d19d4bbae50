"""Planning sweeps, and running them on this machine."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import data_makers
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, TINY, assert_same_weights, train
from sweeps import (
    LUMI,
    SMALL,
    STEERED,
    dry_run,
    held,
    holding,
    processes,
    project,  # noqa: F401
    states,
    status,
    sweep,
    until,
)

from canter import Run
from canter.cli import main
from canter.cluster import freezing, pool
from canter.cluster.sweep import Job, Launch, Sweep

pytestmark = pytest.mark.usefixtures("project")
LOCAL = [*STEERED, "hydra/launcher=local"]


def test_a_failure_is_recorded_and_stops_no_other_run(capsys, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "open-sesame")
    monkeypatch.setenv("SERVICE_KEY", "4f9a61c07be2")
    private = ["+env.kwargs.token=${oc.env:MY_TOKEN}", "hydra.job.env_copy=[SERVICE_KEY]"]
    private += ["env.factory=mine.py:Steered"]  # or the frozen code would include this file
    Path("break-b").write_text("0")  # before the run has written anything itself
    with pytest.raises(SystemExit, match=r"1 of 3 runs did not finish.*canter retry"):
        sweep(*STEERED, "+env.kwargs.role=a,b,c", "hydra.job.chdir=true", *private)
    printed = capsys.readouterr().out
    assert "runs on this machine" in printed and "| sac-small env.kwargs.role=c" in printed
    assert states() == ["finished", "failed", "finished"]
    assert "RuntimeError: the toy broke" in Job(Path("sweep/1")).status["traceback"]
    assert "RuntimeError: the toy broke" in Path("sweep/1/job.log").read_text()
    assert Run("sweep/0").status["id"] != Run("sweep/2").status["id"]
    assert Path("token-a").read_text() == "open-sesame 4f9a61c07be2"
    assert "Logging in with ${oc.env:MY_TOKEN}" in Path("sweep/0/job.log").read_text()
    assert holding("open-sesame") == holding("4f9a61c07be2") == [] and "open-sesame" not in printed
    monkeypatch.delenv("MY_TOKEN")
    with pytest.raises(SystemExit, match="Set the environment variable MY_TOKEN"):
        main(["retry", "sweep"])
    with pytest.raises(SystemExit, match="already holds a sweep"):
        sweep(*LOCAL)
    with pytest.raises(SystemExit, match="configs are frozen"):
        main(["retry", "sweep", "agent.lr=1"])
    with pytest.raises(SystemExit, match=r"Impossible value for hydra\.launcher\.wait"):
        main(["retry", "sweep", "hydra.launcher.wait=soon"])


def test_a_background_sweep_stops_moves_and_continues_with_its_frozen_code(project, capsys):  # noqa: F811
    expected = train(project / "undisturbed", *STEERED).dir
    Path("hold-none").write_text("50")
    sweep(*LOCAL, "env.factory=mine:Steered", "hydra.launcher.wait=false")
    supervisor = int(re.search(r"kill (\d+)", capsys.readouterr().out)[1])
    Path("mine.py").write_text("raise SystemExit('edited')")
    run = held("none")
    assert run.environ()["PYTHONPATH"].startswith(str(project / "sweep/.code"))
    main(["retry", "sweep"])
    assert states() == ["running"] and "Nothing to retry" in capsys.readouterr().out

    os.kill(supervisor, signal.SIGTERM)
    until(lambda: not processes(project))
    assert states() == ["interrupted"]
    Path("sweep").rename("moved")
    main(["retry", "moved"])
    assert_same_weights("moved/0", expected)


def test_the_frozen_canter_needs_no_checkout(project):  # noqa: F811
    freezing.freeze_canter(Sweep("sweep"))
    code = "import canter.envs.base, canter.cluster.pool as pool; print(canter.envs.base.__file__, pool.__file__)"
    environment = os.environ | {"PYTHONPATH": f"{project / 'sweep/.code'}:{ROOT}"}
    files = subprocess.check_output([sys.executable, "-P", "-c", code], cwd=ROOT, env=environment, text=True)
    assert files.count("sweep/.code/canter/") == 2
    for name in "canter", *freezing.SOURCE_PACKAGES:
        sources = [
            path.relative_to(ROOT / name) for path in (ROOT / name).rglob("[!.]*.*[!c]") if path.is_file()
        ]
        copy = project / "sweep/.code/canter" / name.removeprefix("canter")
        assert sources and [path for path in sources if not (copy / path).is_file()] == []


def test_neighbours_are_copied_and_data_is_linked(project):  # noqa: F811
    for name in (
        "lib/more/helper.py",
        "meshes/arm.stl",
        "arm.xml",
        ".env",
        "venv/pyvenv.cfg",
        "venv/bin/a.py",
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("before")
    code = freezing.UserCode(
        Sweep("out/sweep"), {"plugins": ["pytest"], "env": {"factory": "mine.py:Steered"}}
    )
    freezing.freeze_user_code(code.sweep, [code], [])
    copy = Path(code.copies[str(project)])
    assert code.config == {"plugins": ["pytest"], "env": {"factory": f"{copy}/mine.py:Steered"}}
    linked = {
        str(path.relative_to(copy)): path.is_symlink() for path in [*copy.iterdir(), *copy.glob("lib/*/*")]
    }
    assert linked == {"mine.py": 0, "arm.xml": 0, "lib": 0, "lib/more/helper.py": 0, "meshes": 1}


def test_two_local_ranks_train_on_a_relative_dataset():
    data_makers.minari(Path("data"))
    offline = ["env=none", "dataset.path=data", "offline_steps=6", "agent.batch_size=8", "device=cpu"]
    sweep(*TINY["sac"], *offline, "hydra/launcher=local", "hydra.launcher.tasks_per_node=2")
    assert status()[0]["progress"] == {"done": 6, "total": 6, "unit": "updates"}
    assert "2 x cpu" in Path("sweep/0/train.log").read_text()


@pytest.mark.parametrize("chdir", ["true", "false"])
def test_a_relative_dataset_is_found_wherever_hydra_runs_the_job(chdir, project):  # noqa: F811
    data_makers.minari(Path("data"))
    offline = ["env=none", "dataset.path=data", "offline_steps=2", "agent.batch_size=8", "device=cpu"]
    sweep(*TINY["sac"], *offline, "hydra/launcher=basic", f"hydra.job.chdir={chdir}")
    assert states() == ["finished"] and Path.cwd() == project
    assert Run("sweep/0").config["dataset"]["path"] == str(project / "data")


def test_optuna_looks_for_the_highest_score():
    pytest.importorskip("optuna")
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
    sweep(*SMALL, *search, "env=custom", "env.factory=toys:Counting", "max_episode_steps=3,4", "num_steps=16")
    found = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert sorted(row["score"] for row in status()) == [1 + 2 + 3, 1 + 2 + 3 + 4]
    assert (found["best_params"], found["best_value"]) == ({"max_episode_steps": 4}, 10)


def test_hydras_own_launcher_gives_each_job_its_own_wandb_run():
    Path("break-a").write_text("30")
    with mock.patch("canter.logs.logger.WandB") as wandb, pytest.raises(RuntimeError, match="the toy broke"):
        sweep(*STEERED, "+env.kwargs.role=a,b", "hydra/launcher=basic", "use_wandb=true")
    assert states() == ["failed", "finished"]
    assert len({call.args[2] for call in wandb.call_args_list}) == 2
    assert wandb.return_value.close.call_args_list == [mock.call(True), mock.call(False)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent.batch_size=16,0", r"(?s)agent.batch_size=0 is impossible.*job 1"),
        ("dataset.path=absent", "dataset.path=.*absent does not exist"),
        ("env=custom env.factory=absent:Env", "env.factory names absent"),
        ("device=cpu,gpu", "Unknown device 'gpu'"),
        ("seed=range(100000) hydra.launcher.dry_run=true", "more than 1,000 runs.*max_runs"),
        ("seed=shuffle(range(1000000000000))", "more than 1,000 runs"),
        ("seed=range(400) agent=glob(sac*)", "more than 1,000 runs"),
        ("hydra.launcher.include=[absent]", "absent, which does not exist"),
        ("run_dir=mine", "hydra.sweep.dir"),
        ("seed=1,2 hydra.sweep.subdir=same", "same folder"),
        ("hydra.launcher.tasks_per_node=2", "only offline training"),
        ("hydra.launcher.runs_per_job=0", "runs_per_job=0 is impossible"),
        ("hydra.launcher.partition=gpu", "no Slurm controller answers"),
        ("hydra/sweeper=optuna hydra.launcher.wait=false", "wait=true"),
        ("hydra/sweeper=optuna hydra.sweeper.direction=minimize", "direction=maximize"),
        ("hydra/launcher=slurm hydra.launcher.timeout_min=5", "no time to train"),
        ("hydra/launcher=slurm hydra.launcher.mem_per_cpu=2G", "only one of"),
        ("hydra/launcher=lumi", "your own account"),
        ("hydra/launcher=lumi hydra.launcher.account=123", "your own account"),
        ("LUMI hydra.launcher.partition=smallg", "Did you mean 'small-g'"),
        ("LUMI hydra.launcher.timeout_min=4321", "allows 4320 minutes"),
        ("LUMI hydra.launcher.cpus_per_task=64", "allows 56 cores"),
        ("LUMI hydra.launcher.gpus_per_node=9", "allows 8 GPUs"),
        ("LUMI hydra.launcher.mem_per_gpu=500G", "allows 480 GB"),
        ("LUMI hydra.launcher.partition=small", "allows 0 GPUs"),
        (
            "LUMI hydra.launcher.partition=dev-g hydra.launcher.timeout_min=60 seed=1,2,3",
            "2 jobs.*runs_per_job",
        ),
        ("LUMI hydra.launcher.container=absent.sif", "absent.sif does not exist"),
    ],
)
def test_a_bad_sweep_is_refused_whole(overrides, message, monkeypatch):
    monkeypatch.delenv("SBATCH_ACCOUNT", raising=False)
    monkeypatch.setenv("PATH", "")  # so that there is no Slurm
    with pytest.raises(SystemExit, match=message):
        sweep(*overrides.replace("LUMI", " ".join(LUMI)).split())
    assert not Path("sweep").exists()


def test_a_recipes_own_sweep_counts_towards_the_limit(capsys):
    Path("own/recipe").mkdir(parents=True)
    Path("own/recipe/grid.yaml").write_text("# @package _global_\nhydra: {sweeper: {params: {seed: '1,2'}}}")
    grid = [
        "--config-dir=own",
        "recipe=grid",
        "hydra/launcher=local",
        "device=cpu",
        "hydra.launcher.max_runs=3",
    ]
    assert "3 runs on this machine" in dry_run(capsys, *grid, "seed=4,5,6")
    with pytest.raises(SystemExit, match="more than 3 runs"):
        sweep(*grid, "agent=sac,iqrl")


def test_lumis_script(capsys):
    data_makers.minari(Path("data"))
    Path("image.sif").touch()
    offline = [
        "agent=sac",
        "env=walker-walk",
        "dataset.path=data",
        "offline_steps=9",
        "num_episodes=0",
        "seed=1,2",
    ]
    shape = [
        "hydra.launcher.nodes=2",
        "hydra.launcher.tasks_per_node=8",
        "hydra.launcher.container=image.sif",
    ]
    printed = dry_run(capsys, *offline, *LUMI, *shape, "capture_eval_video=true")
    assert printed.startswith("#0 seed=1\n#1 seed=2\n")
    asked = "account=project_123 partition=small-g nodes=2 gpus-per-node=8 ntasks-per-node=8 cpus-per-task=7"
    assert {*asked.split(), "mem-per-gpu=60G", "array=0-1%2", "requeue"} < set(
        re.findall("#SBATCH --(.*)", printed)
    )
    assert "--gres" not in printed and "MUJOCO_GL:-osmesa" in printed and "MIOPEN_USER_DB_PATH" in printed
    assert f"singularity run {shlex.quote(str(Path('image.sif').absolute()))} python " in printed
    subprocess.run(["bash", "-n"], input=printed, text=True, check=True)


@pytest.mark.parametrize(
    ("given", "hub", "cache"),
    [
        ({}, "/home/ada/.cache/huggingface", "/scratch/project_123/ada/cache"),
        ({"HF_HOME": "/flash/my hub"}, "/flash/my hub", "/scratch/project_123/ada/cache"),
        ({"XDG_CACHE_HOME": "/flash/cache"}, "/flash/cache/huggingface", "/flash/cache"),
    ],
)
def test_lumis_jobs_find_the_users_token_and_downloads(given, hub, cache):
    setup = yaml.safe_load((ROOT / "cfgs/hydra/launcher/lumi.yaml").read_text())["setup"]
    ask = "import huggingface_hub.constants as c; print(c.HF_TOKEN_PATH, c.HF_HUB_CACHE)"
    script = "\n".join(
        ["module() { :; }", *setup, shlex.join([sys.executable, "-c", ask]), "echo $XDG_CACHE_HOME"]
    )
    shell = {"HOME": "/home/ada", "USER": "ada", "SLURM_JOB_ACCOUNT": "project_123", **given}
    found = subprocess.check_output(["/bin/bash", "--norc", "-c", script], env=shell, text=True)
    assert found == f"{hub}/token {hub}/hub\n{cache}\n"


def test_slurm_asks_for_a_gpu_unless_the_runs_are_on_the_cpu(capsys):
    assert "--gres=gpu:1" in dry_run(capsys, "hydra/launcher=slurm")
    printed = dry_run(capsys, "hydra/launcher=slurm", "device=cpu", "hydra.launcher.comment='a; $(b)'")
    assert "--gres" not in printed and "--comment='a; $(b)'" in printed


def test_inside_a_container_the_script_is_left_for_sbatch(capsys, monkeypatch):
    Path("image.sif").touch()
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("SINGULARITY_CONTAINER", str(Path("image.sif").absolute()))
    monkeypatch.setenv("SBATCH_ACCOUNT", "project_999")
    monkeypatch.setenv("SBATCH_RESERVATION", "course")
    sweep(*LUMI)
    *command, script = shlex.split(re.search("submit with: (.*)", capsys.readouterr().out)[1])
    assert command == ["env", "-u", "SBATCH_ACCOUNT", "sbatch"]
    assert f"image.sif' {sys.executable} " in Path(script).read_text()
    assert states() == ["pending"]


def test_a_retry_changes_only_what_it_names(monkeypatch):
    Path("image.sif").touch()
    monkeypatch.setenv("PATH", "")
    sweep(*LUMI, "hydra.launcher.container=image.sif")
    main(["retry", "sweep", r"hydra.launcher.setup=['export A=\${HOME}']"])
    main(["retry", "sweep", "hydra.launcher.partitions.small-g.jobs=300"])
    first, _, last = (Launch.read(path).settings for path in sorted(Path("sweep/launches").glob("*.json")))
    first["partitions"]["small-g"]["jobs"] = 300
    assert last == first | {"setup": ["export A=${HOME}"]}


@pytest.mark.parametrize("reply", ["exec sleep 600", "echo 'Slurmctld(primary) at head is DOWN'; exit 1"])
def test_a_silent_controller_never_puts_the_sweep_on_the_login_node(capsys, monkeypatch, reply):
    Path("scontrol").write_text(f"#!/bin/sh\n{reply}\n")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.setattr("canter.cluster.slurm.PING_SECONDS", 0.2)
    with pytest.raises(SystemExit, match="its controller does not answer"):
        sweep("device=cpu", "hydra.launcher.dry_run=true")


@given(st.integers(1, 16), st.integers(1, 4), st.integers(1, 128), st.integers(4, 8))
def test_shares_divide_the_machine_evenly(runs, ranks, cores, gpus):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS")
        shares = pool.divide(runs, ranks, cores, [str(gpu) for gpu in range(gpus)])
    used = sum(share.threads for share in shares) * ranks
    assert cores - runs * ranks < used <= max(cores, runs * ranks)
    assert all(len(set(share.gpus)) == ranks for share in shares)
    loads = [sum(str(gpu) in share.gpus for share in shares) for gpu in range(gpus)]
    assert max(loads) - min(loads) <= 1


def test_runs_take_the_visible_gpus_in_turn(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    job = Job(Path("none"))
    job.plan["config"] = {"device": "cuda", "threads": None}
    shares = pool.local_shares([job] * 9, {"tasks_per_node": 1, "runs_per_job": 2, "array_parallelism": 256})
    assert [share.gpus for share in shares] == [["2"], ["5"], ["2"], ["5"]]
