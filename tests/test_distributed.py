"""Two real processes on the CPU."""

import os
import socket
import subprocess
import sys
import time

import imitation_toys as toys
import psutil
import pytest
import torch
from imitation_support import column, imitate, made, settings
from support import train, weights

from canter import CanterError, Run
from canter.training.ranks import Ranks

# Every source of randomness, uneven padding, and several parts per batch.
OPTIONS = [
    *("agent.obs_types=[state,pixels,goal.state]", "agent.vision.colour=0.2", "agent.state_noise=0.1"),
    *("agent.goal_steps=[2]", "agent.relative_to=[0]", "dataset.valid_fraction=0.2", "offline_steps=10"),
]
# `train.py`, except that each rank leaves its weights behind, and rank 1 may be late or get a signal.
SCRIPT = """
import os, signal, sys, time
from pathlib import Path
import psutil, safetensors.torch
from canter.agents.imitation import Imitator
from canter.cli import main

rank, update = os.environ["RANK"], Imitator.update
def watched(agent, batch):
    metrics = update(agent, batch)
    state = {key: value.contiguous() for key, value in agent.state_dict().items()}
    safetensors.torch.save_file(state, f"rank{rank}.safetensors")
    if rank == "1" and agent.counters["updates"] == int(os.environ.get("STOP_AT", 0)):
        workers = psutil.Process().children()
        Path("pids").write_text(" ".join(str(worker.pid) for worker in workers))
        for process in *workers, psutil.Process():  # as Slurm does it
            process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
    return metrics
Imitator.update = watched
time.sleep(2 * int(rank))
main(["train", *sys.argv[1:]])
"""
LAUNCHERS = {
    "torchrun": [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port={}",
    ],
    "accelerate": [
        *("accelerate.commands.launch", "--multi_gpu", "--num_processes=2"),
        *("--main_process_ip=127.0.0.1", "--main_process_port={}"),
    ],
}


def launch(folder, launcher, *overrides, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "script.py").write_text(SCRIPT)
    command = [
        sys.executable,
        "-m",
        *(part.format(port) for part in LAUNCHERS[launcher]),
        "script.py",
        *overrides,
    ]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        **environment,
    }
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_like_one_process(run, alone, folder):
    assert column(run, "train/lr") == column(alone, "train/lr")
    for name in ("train/loss", "train/grad_norm", "train/samples", "valid/loss", "valid/action_error"):
        assert column(run, name) == pytest.approx(column(alone, name), rel=1e-3)
    # Adam turns the rounding error of a gradient that should be zero into a step, so a few weights may differ.
    ours, theirs = weights(run.dir), weights(alone.dir)
    gaps = torch.cat([(ours[key].float() - theirs[key].float()).abs().flatten() for key in theirs])
    assert gaps.quantile(0.97) < 1e-5
    assert (folder / "rank0.safetensors").read_bytes() == (folder / "rank1.safetensors").read_bytes()


def test_accelerate_gives_one_run_like_one_process_and_waits_for_a_slow_evaluation(tmp_path):
    options = [*OPTIONS, "agent.dropout=0.1", "agent.accumulate=2", "eval_every_updates=5"]
    done = launch(tmp_path, "accelerate", *settings("act", *options, "+env.kwargs.pause=0.5"))
    assert done.returncode == 0, done.stderr
    (config,) = (tmp_path / "output").rglob("config.yaml")
    assert done.stdout.count("machine  2 x cpu") == 1
    assert_like_one_process(Run(config.parent), imitate(tmp_path / "alone", "act", *options), tmp_path)


def test_accelerates_cpu_flag_never_gives_one_process_in_place_of_two(monkeypatch):
    from accelerate.commands.launch import launch_command_parser
    from accelerate.utils.launch import prepare_simple_launcher_cmd_env

    def ranks(count):
        flags = ["--cpu", f"--num_processes={count}", "--num_machines=1", "--mixed_precision=no"]
        arguments = launch_command_parser().parse_args([*flags, "--dynamo_backend=no", "train.py"])
        arguments.use_cpu = True
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", prepare_simple_launcher_cmd_env(arguments)[1])
            return Ranks("cpu").count

    assert ranks(1) == 1
    with pytest.raises(CanterError, match="torchrun --nproc-per-node"):
        ranks(2)


def test_torchrun_stops_on_one_ranks_signal_and_resumes_with_the_same_data(tmp_path):
    options, where = [*OPTIONS, "env=none", "offline_steps=34"], f"run_dir={tmp_path / 'run'}"
    stopped = launch(
        tmp_path, "torchrun", *settings("diffusion", *options), where, "data_workers=2", STOP_AT="3"
    )
    run = Run(tmp_path / "run")
    assert stopped.returncode != 0
    assert (run.status["state"], run.checkpoint("last").name) == ("interrupted", "3")
    workers = (tmp_path / "pids").read_text().split()
    assert len(workers) >= 2
    deadline = time.monotonic() + 60  # helpers of torch and multiprocessing end just after their parent
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    done = launch(tmp_path, "torchrun", where, "resume=true", "device=cpu")
    assert done.returncode == 0, done.stderr
    assert_like_one_process(run, imitate(tmp_path / "alone", "diffusion", *options), tmp_path)


def test_torch_optim_is_averaged_over_ranks_before_it_is_clipped(tmp_path):
    data = [f"dataset.path={made(toys.demonstrate)}", "agent.obs_types=[state]", "env=none", "device=cpu"]
    options = ["plugins=[outside_agents]", "agent=cloner", *data, "offline_steps=8", "agent.logging_freq=2"]
    done = launch(tmp_path, "torchrun", *options, "run_dir=shared")
    assert done.returncode == 0, done.stderr
    shared, alone = Run(tmp_path / "shared"), train(tmp_path / "alone", *options)
    for name in "train/loss", "train/grad_norm":
        assert column(shared, name) == pytest.approx(column(alone, name), rel=1e-4)
    torch.testing.assert_close(weights(shared.dir), weights(alone.dir))
