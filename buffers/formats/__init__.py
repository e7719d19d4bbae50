"""Recognise a dataset's format from its path."""

from collections.abc import Callable
from pathlib import Path

from canter.buffers.dataset_config import is_hub_id
from canter.buffers.formats.base import Source, reading
from canter.buffers.formats.diffusion_zarr import DiffusionZarr
from canter.utils.errors import CanterError, require

SEARCH_DEPTH = 4
# A file or folder that only this format has, and its reader.
_MARKS: dict[str, Callable[[Path], Source]] = {
    "meta/episode_ends": DiffusionZarr,
}


def open_source(path: str) -> Source:
    root = _download(path) if is_hub_id(path) else Path(path).expanduser().resolve()
    if not root.exists():
        raise CanterError(f"{root} does not exist. Set dataset.path to a dataset's folder or file.")
    found = _find(root, SEARCH_DEPTH)
    if len(found) > 1:
        listed = ", ".join(str(place) for place in list(found)[:5])
        raise CanterError(f"{root} holds {len(found)} datasets: {listed}. Set dataset.path to one of them.")
    if not found:
        raise CanterError(
            f"{root} is not a LeRobot, robomimic, DROID, RLDS, zarr, ALOHA or Minari dataset. "
            "Check dataset.path."
        )
    ((place, reader),) = found.items()
    with reading(place):
        return reader(place)


def _find(path: Path, depth: int) -> dict[Path, Callable[[Path], Source]]:
    if path.is_file():
        return {path: DiffusionZarr} if path.suffix.lower() == ".zip" else {}
    for mark, reader in _MARKS.items():
        if (path / mark).exists():
            return {path: reader}
    inside = sorted(child for child in path.iterdir() if not child.name.startswith(".")) if depth else []
    return {place: reader for child in inside for place, reader in _find(child, depth - 1).items()}


def _download(name: str) -> Path:
    repository, _, revision = name.partition("@")
    hub = require("huggingface_hub", "data")
    try:
        return Path(hub.snapshot_download(repository, repo_type="dataset", revision=revision or None))
    except Exception as error:
        raise CanterError(
            f"{name} is no path here, and Hugging Face did not give it. Check dataset.path.\n{error}"
        ) from error
