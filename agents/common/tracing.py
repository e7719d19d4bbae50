"""Finding out whether a step is pure, by listing the tensor operations of a plain call that is then undone."""

import gc
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from canter.agents.common.purity import MARKED
from canter.utils.devices import device_of, randomness_kept

# Their code keeps no state in Python while it works on tensors.
_LIBRARIES = {"canter", "torch", "tensordict", "torchrl", "transformers", "numpy", *sys.stdlib_module_names}
# What runs an override, a hook or a module of the user's. Other callers only run their own dependencies.
_CALLERS = (
    "canter.",
    "torch.nn.modules.",
    "torch.autograd.function",
    "torch.utils._contextlib",
    "torch.amp.",
)


class Impure(BaseException):
    """Says what the step does that a replay would not. The step's own `except Exception` must not hide it."""


class Unmarked(BaseException):
    """Names the function that the step was about to call, which nobody has marked."""


@contextmanager
def undone(owner: nn.Module) -> Iterator[None]:
    """Steps inside leave no trace in the weights or in torch's random state."""
    state = [tensor.detach() for tensor in (*owner.parameters(), *owner.buffers())]
    before = [tensor.clone() for tensor in state]
    try:
        with randomness_kept(device_of(owner)):
            yield
    finally:
        for tensor, value in zip(state, before, strict=True):
            tensor.copy_(value)


def trace(step: Callable[[], Any], owner: nn.Module, known: Sequence[Tensor]) -> tuple[list[Any], Any]:
    """The operations of `step()`, and its result. `known` are the tensors that a replay would read anew."""
    operations, before = _Operations(known), _attributes(owner)
    with undone(owner), operations, _only_marked_code(owner):
        result = step()
    for name, value in _attributes(owner).items():
        if before.get(name) != value:
            raise Impure(f"changes `{name}`, which is not a buffer")
    return operations.listed, result


def _attributes(owner: nn.Module) -> dict[str, Any]:
    """Enough to notice that a Python attribute was set, counted up or appended to."""
    found = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in owner.named_modules()
        for name, value in (vars(module) | module._buffers).items()
    }
    found |= {f"counters[{name!r}]": value for name, value in getattr(owner, "counters", {}).items()}
    return {
        name: value if isinstance(value, int | str) else (id(value), isinstance(value, list) and len(value))
        for name, value in found.items()
    }


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Operations(TorchDispatchMode):
    """Lists each operation with whatever a recording would fix for good: its numbers, shapes and constants."""

    def __init__(self, known: Sequence[Tensor]) -> None:
        super().__init__()
        self.listed: list[Any] = []
        self._places = {_address(tensor): place for place, tensor in enumerate(known)}
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in func.tags:
            raise Impure("reads a tensor's value in Python, as `.item()`, an `if` and torch.optim do")
        if func is torch.ops.aten.lift_fresh.default:  # `torch.tensor`, perhaps in memory that was just freed
            self._made.discard(_address(args[0]))
        for declared, value in zip(func._schema.arguments, args, strict=False):
            if (
                declared.alias_info
                and declared.alias_info.is_write
                and any(map(self._is_foreign, _tensors(value)))
            ):
                raise Impure("changes a tensor that is neither a parameter nor a buffer")
        self.listed.append((func, self._described([args, list(kwargs.items())])))
        result = func(*args, **kwargs)
        if not func.is_view or func is torch.ops.aten.lift_fresh.default:
            self._made.update(map(_address, _tensors(result)))
        return result

    def _is_foreign(self, tensor: Tensor) -> bool:
        return _address(tensor) not in self._places and _address(tensor) not in self._made

    def _described(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._described(item) for item in value]
        if not isinstance(value, Tensor):
            return repr(value)
        if self._is_foreign(value):
            return value.shape, zlib.crc32(value.detach().cpu().double().numpy().tobytes())
        return value.shape, self._places.get(_address(value))


def _tensors(value: Any) -> list[Tensor]:
    return [
        item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, Tensor)
    ]


@contextmanager
def _only_marked_code(owner: nn.Module) -> Iterator[None]:
    """Raises `Unmarked` before the first line of such a function runs, so that it has no effect."""
    depths: dict[CodeType, int] = {}  # of the owner's methods, from its own class up
    for depth, kind in enumerate(type(owner).__mro__):
        for member in vars(kind).values():
            function = getattr(member, "fget", None) or getattr(member, "__wrapped__", member)
            if hasattr(function, "__code__"):
                depths.setdefault(function.__code__, depth)

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        if event != "call" or not _is_users(frame) or frame.f_code in MARKED:
            return
        mark = caller = frame.f_back
        while mark is not None and not (mark.f_code in MARKED and _is_users(mark)):
            mark = mark.f_back
        if mark is None:
            unmarked = caller is not None and caller.f_globals.get("__name__", "").startswith(_CALLERS)
        else:
            unmarked = depths.get(frame.f_code, sys.maxsize) < depths.get(mark.f_code, 0)
        if unmarked:
            raise Unmarked(frame.f_code.co_qualname)

    profiler, collecting = sys.getprofile(), gc.isenabled()
    gc.disable()  # or anyone's finaliser might seem to be part of the step
    sys.setprofile(on_call)
    try:
        yield
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
        if collecting:
            gc.enable()


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
