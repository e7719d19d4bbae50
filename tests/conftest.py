import os
import sys
import tempfile
from pathlib import Path

import absl.logging
import pytest
from hypothesis import settings

ROOT = Path(__file__).parent.parent

# Tests run side by side, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
)
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))

# When Hydra sets up logging, absl's handler closes the stream that it was imported with, which would be pytest's.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def private_caches():
    with tempfile.TemporaryDirectory() as folder:
        for name in ("XDG_CACHE_HOME", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            os.environ[name] = folder
        os.environ["XDG_CONFIG_HOME"] = f"{folder}/config"
        os.environ.setdefault("MPLCONFIGDIR", str(Path.home() / ".cache" / "matplotlib"))
        yield


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing a run's curves takes longer than a short run itself."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)
    monkeypatch.setattr("canter.training.train._draw_curves", lambda *arguments: None)
