"""A piece: consecutive steps of one episode as safetensors, the same in a spool, on the wire and in an inbox."""

import dataclasses
import json
import math
import re
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from safetensors import SafetensorError
from tensordict import TensorDict

from canter.envs.rollout import EpisodeStats
from canter.utils.errors import CanterError
from canter.utils.spec import Feature, Spec

PIECE_VERSION = 1
MAX_STEPS = 1000
ENDS = ("", "terminated", "truncated", "diverged")
_COLUMNS = {"reward": "float32", "intervened": "bool", "env_steps": "int32"}


class Refused(CanterError):
    """A message that must not be stored. It says why."""


@dataclass
class Header:
    actor: str  # random for each process
    number: int  # counts that actor's pieces from 1, so that one sent twice is stored once
    steps: int
    env_steps: int
    weights: int  # the update of the oldest weights that acted
    end: str  # of the episode, if this piece has its last step
    # The episode's totals so far
    episode_steps: int
    episodic_return: float
    success: bool | None
    interventions: int


def encode(
    steps: TensorDict, episode: EpisodeStats, spec: Spec, actor: str, number: int, weights: int
) -> bytes:
    """T steps take T + 1 observations. After a physics blow-up the last one is a stand-in."""
    after, last = steps["next"], steps["next"][-1]
    seen = {
        f"observation.{key}": torch.cat([steps[key], after[key][-1:]]).numpy() for key in spec.observations
    }
    tensors = {key: after[key].numpy().ravel().astype(dtype) for key, dtype in _COLUMNS.items()}
    tensors |= {**seen, "action": steps["action"].contiguous().numpy()}
    end = next((name for name in ("diverged", "terminated", "truncated") if last[name]), "")
    totals = episode.steps, episode.episodic_return, episode.success, episode.interventions
    header = Header(actor, number, len(steps), int(tensors["env_steps"].sum()), weights, end, *totals)
    metadata = {"format_version": str(PIECE_VERSION), "header": json.dumps(dataclasses.asdict(header))}
    return safetensors.numpy.save(tensors, metadata)


def read_header(piece: bytes) -> Header:
    size = int.from_bytes(piece[:8], "little")
    try:
        metadata = json.loads(piece[8 : 8 + min(size, 2**16)])["__metadata__"]
        version = metadata["format_version"]
        if version != str(PIECE_VERSION):
            raise Refused(f"The steps have format version {version!r:.20}, not {PIECE_VERSION}.")
        header = Header(**json.loads(metadata["header"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Refused("The steps are cut off, or not safetensors with canter's header.") from None
    for field in dataclasses.fields(header):
        value, kind = getattr(header, field.name), field.type
        if not isinstance(value, kind) or (kind is int and not 0 <= value < 2**53):  # type: ignore[arg-type]
            raise Refused(f"The header's {field.name} is impossible: {value!r:.40}.")
    possible = {
        "actor": re.fullmatch(r"[0-9a-f]{16}", header.actor),
        "number": header.number >= 1,
        "steps": 1 <= header.steps <= min(MAX_STEPS, header.episode_steps + (header.end == "diverged")),
        "end": header.end in ENDS,
        "episodic_return": math.isfinite(header.episodic_return),
        "interventions": header.interventions <= header.episode_steps,
    }
    for name in (name for name, holds in possible.items() if not holds):
        raise Refused(f"The header's {name} is impossible: {getattr(header, name)!r:.40}.")
    return header


def check(piece: bytes, spec: Spec, action_repeat: int) -> Header:
    """Refuse anything that is not whole, finite and of the learner's shapes."""
    header = read_header(piece)
    try:
        tensors = safetensors.numpy.load(piece)
    except (SafetensorError, KeyError, TypeError, ValueError):  # NumPy lacks some of safetensors' types
        raise Refused("The steps are cut off, or their tensors are damaged.") from None
    wanted = {
        **{
            f"observation.{k}": Feature((header.steps + 1, *f.shape), f.dtype)
            for k, f in spec.observations.items()
        },
        **{key: Feature((header.steps,), dtype) for key, dtype in _COLUMNS.items()},
        "action": Feature((header.steps, spec.action_dim)),
    }
    if set(tensors) != set(wanted):
        raise Refused(f"The steps have the keys {sorted(tensors)!s:.300}, not {sorted(wanted)}.")
    for key, value in tensors.items():
        if Feature(value.shape, value.dtype.name) != (feature := wanted[key]):
            raise Refused(
                f"{key} has the shape {value.dtype}{list(value.shape)}, not {feature.dtype}{list(feature.shape)}."
            )
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise Refused(f"{key} holds NaN or infinity.")
    low, high = np.array([spec.action_low, spec.action_high], np.float32)
    if (np.abs(tensors["action"].clip(low, high) - tensors["action"]) > 1e-3 * (high - low)).any():
        raise Refused("An action is outside the bounds of the environment.")
    repeats = tensors["env_steps"]
    if repeats.min() < 1 or repeats.max() > action_repeat or repeats.sum() != header.env_steps:
        raise Refused(f"env_steps does not fit env.action_repeat={action_repeat} or the header.")
    return header


def decode(piece: bytes, spec: Spec, stream: int, is_init: bool) -> tuple[TensorDict, list[EpisodeStats]]:
    """The steps of a piece that passed `check`, and their episode if they end it."""
    header = read_header(piece)
    tensors, places = safetensors.torch.load(piece), torch.arange(header.steps)
    seen = {key: tensors[f"observation.{key}"] for key in spec.observations}
    is_last = (places == header.steps - 1)[:, None]
    after = {
        **{key: values[1:] for key, values in seen.items()},
        "reward": tensors["reward"][:, None],
        "terminated": is_last & (header.end == "terminated"),
        "truncated": is_last & (header.end in ("truncated", "diverged")),
        "done": is_last & bool(header.end),
        "diverged": is_last[:, 0] & (header.end == "diverged"),
        "intervened": tensors["intervened"],
        "env_steps": tensors["env_steps"].long(),
    }
    steps = {key: values[:-1] for key, values in seen.items()} | {"action": tensors["action"], "next": after}
    steps |= {"stream": torch.full_like(places, stream), "is_init": (places == 0)[:, None] & is_init}
    episode = EpisodeStats(0, header.episode_steps, header.episodic_return)
    episode.success, episode.interventions = header.success, header.interventions
    return TensorDict(steps, [header.steps]), [episode] if header.end else []
