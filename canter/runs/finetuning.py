"""`checkpoint=`: starting a new run from the weights of another."""

from pathlib import Path

from canter.agents.base import Agent
from canter.agents.optim import Adam
from canter.cfgs.train import TrainConfig
from canter.runs.checkpoints import POLICY, STATE, TRAINING
from canter.runs.packing import unpack
from canter.runs.run import Run
from canter.runs.weights import load_tensors, load_weights
from canter.utils.errors import CanterError
from canter.utils.files import read_json
from canter.utils.spec import Spec


def inherited(cfg: TrainConfig) -> tuple[TrainConfig, Spec | None]:
    """The config of a run that starts from `cfg.checkpoint`, and the spec that those weights were trained on."""
    path = Path(str(cfg.checkpoint))
    run = next(
        (Run(folder) for folder in (path, *path.parents[:3]) if (folder / "config.yaml").exists()), None
    )
    return cfg, run.spec if run else None


def start_from(agent: Agent, checkpoint: str) -> None:
    """Take over the networks of a run, a checkpoint or a policy file. Optimisers and replay start afresh."""
    path = Path(checkpoint)
    if not path.exists():
        raise CanterError(f"checkpoint={path} does not exist.")
    folder = Run(path).checkpoint("last") if (path / "config.yaml").exists() else path
    load_weights(agent.policy, load_tensors(path if path.is_file() else folder / POLICY), folder)
    if not (folder / TRAINING).is_file():
        agent.adopt_policy()
        return
    fresh = (
        "random.",
        "packed.",
        *(f"{name}." for name, module in agent.named_modules() if isinstance(module, Adam)),
    )
    saved = {
        key: value for key, value in load_tensors(folder / TRAINING).items() if not key.startswith(fresh)
    }
    own = {key: value for key, value in agent.state_dict().items() if key.startswith(("policy.", *fresh))}
    load_weights(agent, saved | own, folder)
    # Such as the reward's scale, in whose units the critics have learnt.
    counters = unpack(
        read_json(folder / STATE)["state"]["agent"], load_tensors(folder / TRAINING), agent.device
    )
    agent.counters.update(counters, updates=0)
