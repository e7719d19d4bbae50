"""Replaying the steps marked `@pure`, compiled or as CUDA graphs, and checking that they are pure."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import getitem
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.agents.common.compiling import Step, captured, compiled
from canter.agents.common.purity import active_graphs, is_recordable
from canter.agents.common.tracing import Impure, Unmarked, trace
from canter.utils.devices import device_of
from canter.utils.errors import CanterError

log = logging.getLogger(__name__)

MAX_VARIANTS = 32
CHECKED_CALLS = (2, 10, 100, 1000)  # and before every checkpoint
FAR_AHEAD = 1_000_000_007


class Graphs:
    """Within `call`, the marked methods of `owner` are recorded once and replayed. Elsewhere they are plain."""

    def __init__(self, owner: nn.Module, compile: bool = False, cuda_graphs: bool = False) -> None:
        self.owner, self.compile, self.cuda_graphs = owner, compile, cuda_graphs
        self.enabled = (compile or cuda_graphs) and is_recordable(type(owner))
        self._variants: dict[Hashable, _Variant] = {}

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self.enabled:
            return function(*args)
        with _active(self):
            return function(*args)

    def run(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        layout = _flatten((args, kwargs), tensors)
        with _active(None):  # a marked method that this one calls is part of it
            if (variant := self._variants.get((method, layout))) is None:
                variant = self._variants[method, layout] = self._record(method, layout, tensors)
            return method(self.owner, *args, **kwargs) if variant.replay is None else variant(tensors)

    def check(self) -> None:
        """Raise unless every recorded step would still be recorded as it was."""
        for variant in self._variants.values():
            variant.check()

    def _record(self, method: Callable[..., Any], layout: Hashable, tensors: list[Tensor]) -> "_Variant":
        variant = _Variant(self.owner, method, layout, tensors)
        if len(self._variants) == MAX_VARIANTS:
            raise variant.error(f"has had {MAX_VARIANTS} different arguments that are not tensors or floats")
        if obstacle := variant.examine(any(tensor.requires_grad for tensor in tensors)):
            log.info(f"{variant.name} runs as it is written, because it {obstacle}.")
            return variant
        with variant.modes():
            step: Step = variant.plain
            if self.compile:
                step = compiled(step, self.owner, variant.example, variant.name)
            if self.cuda_graphs:
                step = captured(step, self.owner, variant.example, variant.name)
        variant.replay = step
        return variant


class _Variant:
    """A marked method with one layout of arguments."""

    def __init__(self, owner: nn.Module, method: Any, layout: Hashable, tensors: Sequence[Tensor]) -> None:
        self.owner, self.method, self.layout, self.name = owner, method, layout, method.__qualname__
        self.device, self.learns = device_of(owner), torch.is_grad_enabled()
        with self.modes():
            self.example = [
                tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
                for tensor in tensors
            ]
        self.state = _State(owner)
        self.replay: Step | None = None
        self.operations: list[Any] = []
        self.returned: Any = None
        self.calls = 0

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        assert self.replay is not None
        self.calls += 1
        self._follow_assignments()
        if self.calls in CHECKED_CALLS:
            self.check()
        if self.device.type != "cpu":  # floats arrive on the CPU
            tensors = [tensor.to(self.device, non_blocking=True) for tensor in tensors]
        return _unflatten(self.returned, iter(self.replay(tensors)))

    @contextmanager
    def modes(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.set_grad_enabled(self.learns):
            yield

    def plain(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = _unflatten(self.layout, iter(tensors))
        outputs: list[Tensor] = []
        self.returned = _flatten(self.method(self.owner, *args, **kwargs), outputs)
        return outputs

    def examine(self, is_given_gradients: bool) -> str | None:
        """Why it is not to be recorded, where that is no fault. An impure step raises."""
        try:
            self.operations, outputs = self._trace()
        except Unmarked as function:
            return f"calls {function}, which is not marked `@pure`"
        if is_given_gradients or any(output.requires_grad for output in outputs):
            return "takes or returns tensors that are not detached"
        counters = getattr(self.owner, "counters", {})
        before = dict(counters)
        try:  # a step that reads a counter shows it now, and not when the counter passes some threshold
            counters.update({key: value + FAR_AHEAD for key, value in before.items() if type(value) is int})
            self._compare()
        finally:
            counters.update(before)
        return None

    def check(self) -> None:
        if self.replay is not None:
            self._follow_assignments()
            self._compare()

    def _follow_assignments(self) -> None:
        if name := self.state.gather():
            raise CanterError(
                f"`{name}` was replaced after {self.name} had been recorded with it. Change it in place, or set "
                "compile=false cuda_graphs=false."
            )

    def _compare(self) -> None:
        try:
            same = self._trace()[0] == self.operations
        except Unmarked as function:
            raise self.error(f"has begun to call {function}, which is not marked") from None
        if not same:
            raise self.error(
                "depends on something that changes, such as a counter, an attribute or NumPy's random numbers"
            )

    def _trace(self) -> tuple[list[Any], list[Tensor]]:
        try:
            with self.modes():
                operations, outputs = trace(
                    lambda: self.plain(self.example), self.owner, [*self.state.tensors, *self.example]
                )
        except Impure as reason:
            raise self.error(str(reason)) from None
        return [*operations, self.returned], outputs

    def error(self, reason: str) -> CanterError:
        return CanterError(
            f"{self.name} is marked `@pure`, but it {reason}, so replaying it would be wrong. Move that into "
            "`update` and pass the value in, remove the mark, or set compile=false cuda_graphs=false."
        )


class _State:
    """A module's weights and buffers, in the memory that a recording reads and writes."""

    def __init__(self, owner: nn.Module) -> None:
        modules: list[Any] = list(owner.modules())
        self._children = [(each._modules, each._modules.copy()) for each in modules if each._modules]
        groups = [group for each in modules for group in (each._parameters, each._buffers)]
        places = [(group, key) for group in groups for key, tensor in group.items() if tensor is not None]
        self._groups, self._keys = [group for group, _ in places], [key for _, key in places]
        self.tensors = [group[key].data for group, key in places]
        self._addresses = [tensor.data_ptr() for tensor in self.tensors]

    def gather(self) -> str | None:
        """Moves what was assigned since, as by `weight.data = ...`, into that memory. Returns what cannot be moved."""
        for children, before in self._children:
            if children != before:
                return next(key for key in before | children if children.get(key) is not before.get(key))
        current: Iterator[Any] = map(getitem, self._groups, self._keys)
        if list(map(Tensor.data_ptr, current)) == self._addresses:
            return None
        for group, key, memory in zip(self._groups, self._keys, self.tensors, strict=True):
            if (now := group[key]).data_ptr() != memory.data_ptr():
                is_shared = now.data_ptr() in self._addresses
                if is_shared or (now.shape, now.dtype) != (memory.shape, memory.dtype):
                    return key
                now.data = memory.copy_(now.data)
        return None


@contextmanager
def _active(graphs: Graphs | None) -> Iterator[None]:
    token = active_graphs.set(graphs)
    try:
        yield
    finally:
        active_graphs.reset(token)


def _flatten(tree: Any, tensors: list[Tensor]) -> Hashable:
    """Appends the tensors in `tree`, and returns the rest of it as (kind, contents)."""
    if isinstance(tree, float):
        tree = torch.tensor(tree, dtype=torch.float32)
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return Tensor, (tree.shape, tree.dtype)
    if isinstance(tree, list | tuple):
        return type(tree), tuple([_flatten(item, tensors) for item in tree])
    if isinstance(tree, Mapping):
        items = tuple([(key, _flatten(item, tensors)) for key, item in tree.items()])
        return (TensorDict, (items, tree.batch_size)) if isinstance(tree, TensorDictBase) else (dict, items)
    return None, tree


def _unflatten(layout: Any, tensors: Iterator[Tensor]) -> Any:
    kind, contents = layout
    if kind is Tensor:
        return next(tensors)
    if kind is TensorDict:
        return TensorDict(_unflatten((dict, contents[0]), tensors), contents[1])
    if kind is dict:
        return {key: _unflatten(item, tensors) for key, item in contents}
    if kind is None:
        return contents
    items = [_unflatten(item, tensors) for item in contents]
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
