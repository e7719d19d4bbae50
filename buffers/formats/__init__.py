"""Recognise a dataset's format from its path."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from canter.buffers.dataset_config import is_hub_id
from canter.buffers.formats.base import Source
from canter.buffers.formats.diffusion_zarr import DiffusionZarr
from canter.buffers.formats.episode_files import Aloha, Droid
from canter.buffers.formats.files import files_in, reading
from canter.buffers.formats.hdf5 import open_hdf5
from canter.buffers.formats.lerobot import LeRobot
from canter.buffers.formats.minari import Minari
from canter.buffers.formats.rlds import Rlds
from canter.buffers.formats.robomimic import Robomimic
from canter.buffers.hub import download
from canter.utils.errors import CanterError

SEARCH_DEPTH = 4
Found = dict[Path, Callable[[Path], Source]]
# A path that only a folder of each format holds.
_MARKS: dict[str, Callable[[Path], Source]] = {
    "meta/info.json": LeRobot,
    "meta/episode_ends": DiffusionZarr,
    "dataset_info.json": Rlds,
    "main_data.hdf5": Minari,
    "0/metadata.json": Minari,
}


def open_source(path: str, pin: str | None = None) -> Source:
    """The dataset at `path`, or the only one below it."""
    root = download(path, pin) if is_hub_id(path) else Path(path).expanduser().resolve()
    if not root.exists():
        raise CanterError(f"{root} does not exist. Set dataset.path to a dataset's folder or file.")
    root = root.parent if root.name == "main_data.hdf5" else root
    with reading(root):
        zipped = root.suffix.lower() == ".zip" and root.is_file()
        found: Found = {root: DiffusionZarr} if zipped else _find(root, SEARCH_DEPTH) or _find_hdf5(root)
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


def _find(path: Path, depth: int) -> Found:
    if not path.is_dir():
        return {path: DiffusionZarr} if path.name.lower().endswith(".zarr.zip") else {}
    for mark, reader in _MARKS.items():
        if (path / mark).exists():
            return {path: reader}
    inside = sorted(child for child in path.iterdir() if not child.name.startswith(".")) if depth else []
    return {place: reader for child in inside for place, reader in _find(child, depth - 1).items()}


def _find_hdf5(root: Path) -> Found:
    files = [path for path in files_in(root) or [root] if path.suffix.lower() in (".h5", ".hdf5")]
    if not files:
        return {}
    with open_hdf5(files[0]) as file:
        if "data" in file:
            return dict.fromkeys(files, Robomimic)
        if "action/cartesian_position" in file:
            return {root: partial(Droid, files=files)}
        return {root: partial(Aloha, files=files)} if "action" in file and "observations" in file else {}
