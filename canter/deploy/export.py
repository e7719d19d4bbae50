"""A policy as a folder of its own: its description, its weights, and a program that needs only torch."""

import dataclasses
import os
import shutil
from pathlib import Path

import torch

from canter.agents.base import Policy
from canter.cfgs.secrets import storable
from canter.deploy.loading import DESCRIPTION, load_trained
from canter.deploy.reading import TrainingEnv
from canter.runs.checkpoints import POLICY
from canter.runs.run import FORMAT_VERSION, Run
from canter.runs.weights import load_tensors, tensor_bytes
from canter.utils.errors import CanterError
from canter.utils.files import write_atomic, write_json

PROGRAM = "policy.pt2"


def export(run: Run, out: Path, checkpoint: str | int = "best", trust: bool = False) -> Path:
    """Writes to a temporary folder and renames it, so that `out` is never left incomplete."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CanterError(f"{out} exists and is not an empty folder. Choose another.")
    folder = run.checkpoint(checkpoint)  # once, since a run that still trains moves its links
    policy, cfg, spec = load_trained(run, folder.name, "cpu", trust)
    env = TrainingEnv.of_run(run.settings["env"])
    description = {
        "format_version": FORMAT_VERSION,
        "checkpoint": folder.name,
        "inputs": [key for key in policy.input_spec.observations if key not in policy.optional],
        "history": policy.n_obs_steps,
        "ensemble_decay": policy.ensemble_decay,
        "spec": dataclasses.asdict(spec),
        "env": env and dataclasses.asdict(env),
        **storable({"agent": dataclasses.asdict(cfg)}),
    }
    staging = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        staging.mkdir(parents=True)
        write_json(staging / DESCRIPTION, description)
        write_atomic(staging / POLICY, tensor_bytes(load_tensors(folder / POLICY)))
        torch.export.save(_program(policy), staging / PROGRAM)
        staging.rename(out)
    except OSError as error:
        raise CanterError(f"Cannot write {out}: {error}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return out


def _program(policy: Policy) -> torch.export.ExportedProgram:
    """Takes {key: [batch, history, *shape]} for any batch size, as `Policy.forward` does."""
    example = {
        key: torch.zeros(2, policy.n_obs_steps, *feature.shape, dtype=getattr(torch, feature.dtype))
        for key, feature in policy.input_spec.observations.items()
        if key not in policy.optional
    }
    policy.requires_grad_(False)
    for (
        weight
    ) in policy.parameters():  # or `torch.export.save` mistakes a channels-last weight for a shared one
        weight.data = weight.data.contiguous()
    batch = {key: {0: torch.export.Dim.DYNAMIC} for key in example}
    program = torch.export.export(policy, (example,), dynamic_shapes=(batch,))
    program.example_inputs = None  # they would be saved as a pickle
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has the paths of this machine's files
    return program
