"""From what an environment returns to canter's observation keys. It works on NumPy arrays and on tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from canter.utils.errors import CanterError, unknown
from canter.utils.names import is_within, joined

MAX_DEPTH = 32
SMALLEST_IMAGE, SMALLEST_FLAT_IMAGE = 16, 32  # pixels a side; uint8 with channels is an image at any size
_GOALS = ("goal.state", "goal.pixels")


class Layout:
    """Learns from one observation, an array or nested dicts and tuples of them, how to read all the others.

    Images become `pixels`, or `pixels.<name>` if there are several. Text is the `instruction`. `goal.state`,
    `goal.pixels*` and the entries in `separate` keep their names. The rest is joined into `state`, in the order of
    its sorted keys, unless `state` lists the entries for it. With `batched`, each array has a leading axis.
    """

    def __init__(
        self,
        example: Any,
        state: Sequence[str] | None = None,
        separate: Sequence[str] = (),
        any_images: bool = True,
        batched: bool = False,
    ) -> None:
        self.lead = int(batched)
        leaves = dict(_leaves(example, "", batched))
        self.shapes = {name: tuple(value.shape[self.lead :]) for name, value in leaves.items()}
        self.text: str | None = None
        self.vectors: dict[str, list[str]] = {}
        self.images: dict[str, str] = {}
        self._any_images, cameras, self._up_to_255 = any_images, [], set[str]()
        for name in state or ():
            if not (found := [leaf for leaf in leaves if is_within(leaf, [name])]):
                raise unknown("entry of the observation in env.state", name, leaves)
            self.vectors.setdefault("state", []).extend(found)
        for name, value in leaves.items():
            own = (
                name if name.startswith(_GOALS) else next((k for k in separate if is_within(name, [k])), None)
            )
            if _kind(value) == "text":
                self.text = name
            elif not own and name in self.vectors.get("state", ()):
                continue
            elif self._is_image(self.shapes[name], _kind(value)):
                self.images.update({name: name}) if own else cameras.append(name)
            elif own or state is None:
                self.vectors.setdefault(own or "state", []).append(name)
        self.images = {
            "pixels" if len(cameras) == 1 else f"pixels.{name}": name for name in cameras
        } | self.images

    def _is_image(self, shape: tuple[int, ...], kind: str) -> bool:
        if kind == "uint8" and len(shape) == 3:
            return True
        if not self._any_images or not 2 <= len(shape) <= 4:
            return False
        smallest = SMALLEST_FLAT_IMAGE if len(shape) == 2 and kind != "uint8" else SMALLEST_IMAGE
        return min(shape[_rows_axis(shape) :][:2]) >= smallest

    @property
    def names(self) -> dict[str, list[str]]:
        """Of each vector's numbers, where it is joined from several entries."""
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        named = {key: joined({name: sizes[name] for name in names}) for key, names in self.vectors.items()}
        return {key: names for key, names in named.items() if names}

    def __call__(self, raw: Any) -> dict[str, Any]:
        """New arrays, which the environment cannot write into later."""
        leaves = dict(_leaves(raw, "", bool(self.lead)))
        if (shapes := {name: value.shape[self.lead :] for name, value in leaves.items()}) != self.shapes:
            raise CanterError(
                f"The observation was {_described(self.shapes)} at first, and is now {_described(shapes)}."
            )
        observation = {key: self._image(name, leaves[name]) for key, name in self.images.items()}
        for key, names in self.vectors.items():
            parts = [leaves[name] for name in names]
            if self.lead:
                import torch

                observation[key] = torch.cat([part.reshape(len(part), -1).float() for part in parts], 1)
            else:
                observation[key] = np.concatenate(parts, axis=None, dtype=np.float32)
        return observation if self.text is None else observation | {"instruction": leaves[self.text]}

    def _image(self, name: str, value: Any) -> Any:
        if _kind(value) == "float" and name not in self._up_to_255 and value.max() > 1:
            self._up_to_255.add(name)  # so that a later frame that is nearly black is not taken for 0 to 1
        return as_image(value, name, self.lead, self._any_images, name in self._up_to_255)


def gather(raw: Any) -> dict[str, np.ndarray]:
    """One observation by itself."""
    return Layout(raw)(raw)


def as_image(value: Any, name: str, lead: int = 0, rearrange: bool = True, up_to_255: bool = False) -> Any:
    """A new uint8 [height, width, channels], from any order of axes. Stacked frames become channels."""
    is_array = isinstance(value, np.ndarray)
    if _kind(value) != "uint8":
        low, high = value.min().item(), value.max().item()
        if _kind(value) == "float" and not up_to_255 and 0 <= low <= high <= 1:
            value = (255 * value).round()
        elif not (
            0 <= low <= high <= 255 and (_kind(value) != "float" or bool((value == value.round()).all()))
        ):
            raise CanterError(
                f"The observation {name or 'itself'} is an image of {list(value.shape[lead:])} with values from "
                f"{low:.4g} to {high:.4g}. Give it as uint8 or from 0 to 1, or list it in env.state if it is no image."
            )
        value = value.astype(np.uint8) if is_array else value.byte()
    if rearrange:
        rows = lead + _rows_axis(value.shape[lead:])
        axes = (rows, rows + 1), (lead, lead + 1)
        value = np.moveaxis(value, *axes) if is_array else value.movedim(*axes)
        value = value.reshape(*value.shape[: lead + 2], -1)
    return value.copy() if is_array else value.contiguous().clone()


def _rows_axis(shape: Sequence[int]) -> int:
    """Rows and columns are the neighbouring axes that hold the most, unless channels plainly come last."""
    if len(shape) > 2 and shape[-1] in (1, 3, 4):
        return len(shape) - 3
    return max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))


def _kind(value: Any) -> str:
    name = str(value.dtype).removeprefix("torch.")
    return "text" if name.startswith("<U") else "float" if "float" in name else name


def _described(shapes: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {list(shape)}".strip() for name, shape in shapes.items())


def _leaves(raw: Any, path: str, batched: bool, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Tensors for a batch, which stay on their device, and NumPy arrays for one environment."""
    if type(raw) is np.ndarray and not batched and raw.dtype.kind == "f":  # by far the most usual
        yield path, raw
    elif isinstance(raw, Mapping | tuple) and not (
        batched and isinstance(raw, tuple) and isinstance(raw[0], str)
    ):
        if depth == MAX_DEPTH:
            raise CanterError(f"The observation is nested more than {MAX_DEPTH} deep.")
        for key in range(len(raw)) if isinstance(raw, tuple) else sorted(raw.keys()):
            name = f"{path}.{key}" if path not in ("", "pixels") else str(key)
            yield from _leaves(raw[key], name, batched, depth + 1)
    elif hasattr(raw, "detach"):
        yield path, raw.detach() if batched else raw.numpy(force=True)
    else:
        try:
            value = np.asarray(raw)
        except ValueError:  # rows of unequal length
            value = np.asarray(None)
        if value.dtype.kind not in "fiubU":
            raise CanterError(
                f"The observation {path or 'itself'} is {raw!r:.60}, which is neither numbers nor text."
            )
        if batched and value.dtype.kind != "U":
            import torch

            yield path, torch.from_numpy(np.require(value, requirements=["C", "W"]))
        else:
            yield path, value


def entries_of(raw: Any) -> list[tuple[str, np.ndarray]]:
    """The arrays in one observation, each with its dotted name."""
    return list(_leaves(raw, "", False))
