"""Train control policies from rewards, demonstrations or both."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout, agents/, envs/ and the others lie beside this folder; a wheel has them inside it.
if not (Path(__file__).parent / "cfgs").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from canter.cfgs.compose import load_config
    from canter.cfgs.registry import register_agent, register_env
    from canter.deploy.loading import load_policy
    from canter.runs.run import Run
    from canter.training.train import train
    from canter.utils.errors import CanterError

__all__ = ["CanterError", "Run", "load_config", "load_policy", "register_agent", "register_env", "train"]

# Loaded on first use, so that `--help` and `canter status` do not wait for torch.
_MODULES = {
    "CanterError": "utils.errors",
    "Run": "runs.run",
    "load_config": "cfgs.compose",
    "load_policy": "deploy.loading",
    "register_agent": "cfgs.registry",
    "register_env": "cfgs.registry",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'canter' has no attribute {name!r}")
    return getattr(import_module(f"canter.{_MODULES[name]}"), name)
