"""Running an update or a policy as it is written, as one compiled graph, or as a CUDA graph.

To compile, one call is recorded as a graph of tensor operations: forward, backward, optimisers and targets.
Inductor, the backend of torch.compile, turns it into a library that runs with no Python in between, which
halves the time of a small agent's update. Libraries are cached, so only the first run of a kind waits.
"""

import hashlib
import io
import logging
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import filelock
import torch
from torch import Tensor, nn

from canter.utils import signals
from canter.utils.devices import has_compiler, randomness_kept
from canter.utils.files import write_atomic

log = logging.getLogger(__name__)

Step = Callable[[Sequence[Tensor]], dict[str, Tensor]]

CPU_OPTIONS = {
    "fallback_random": True,  # torch's own generator is the faster one for rows as short as actions
    "cpp.vec_isa_ok": True,  # skips seconds of trial builds; a compiler that cannot do it fails the real one
    "aot_inductor.package": True,
    # The wrapper only calls the kernels. Optimising it would double the wait and gain nothing.
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.enable_line_tables": False,
}
GPU_OPTIONS = {
    "deterministic": True,  # or timing picks the kernels
    "triton.mix_order_reduction": False,  # it can give wrong LayerNorm gradients (pytorch/pytorch#193061)
}

_recording = ContextVar("recording", default=False)
is_recording = _recording.get


class Graphs:
    """Runs steps that read and change nothing but their arguments and the tensors of `owner`."""

    def __init__(self, owner: nn.Module, name: str, compile: bool = False, cuda_graphs: bool = False) -> None:
        self.owner, self.name, self.compile, self.cuda_graphs = owner, name, compile, cuda_graphs
        self.device = next(iter([*owner.parameters(), *owner.buffers()])).device
        self._steps: dict[Hashable, Step] = {}

    def run(self, eager: Step, tensors: Sequence[Tensor], *variant: Hashable) -> dict[str, Tensor]:
        """`eager(tensors)` on the owner's device. Calls with the same `variant` and shapes replay the first."""
        if not (self.compile or self.cuda_graphs):
            return eager(self._moved(tensors))
        key = (*variant, *(tensor.shape for tensor in tensors))
        if key not in self._steps:
            learning = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(learning):
                example = [
                    t.to(self.device, copy=True, memory_format=torch.contiguous_format) for t in tensors
                ]
                step = self._compiled(eager, example) if self.compile else eager
                replay = self._captured(step, example) if self.cuda_graphs else None
                self._steps[key] = replay or (lambda tensors: step(self._moved(tensors)))
        return self._steps[key](tensors)

    def _moved(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self.device, non_blocking=True) for tensor in tensors]

    def _compiled(self, eager: Step, example: Sequence[Tensor]) -> Step:
        if not has_compiler():
            log.warning(f"The {self.name} cannot be compiled without a C++ compiler, so it runs as it is.")
            return eager
        try:
            with signals.interruptible():
                return _recorded(eager, self.owner, example, self.name)
        except Exception as error:
            log.warning(f"The {self.name} cannot be compiled here, so it runs as it is. {error!r:.500}")
            return eager

    def _captured(self, step: Step, inputs: Sequence[Tensor]) -> Step | None:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _undone(self.owner, self.device):
            step(inputs)  # libraries set themselves up on first use, which cannot be captured
            obstacle = _waits_for_the_gpu(step, inputs)
        torch.cuda.current_stream().wait_stream(stream)
        if obstacle:
            log.warning(f"The {self.name} cannot be a CUDA graph, so it runs as it is: {obstacle}")
            return None
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            results = step(inputs)
            outputs = torch.stack([value.float() for value in results.values()])
        names = list(results)

        def replay(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
            for static, tensor in zip(inputs, tensors, strict=True):
                static.copy_(tensor, non_blocking=True)
            graph.replay()
            return dict(zip(names, outputs.clone().unbind(), strict=True))

        return replay


def _waits_for_the_gpu(step: Step, inputs: Sequence[Tensor]) -> RuntimeError | None:
    """Asked before capturing, because a capture that fails leaves the GPU's generator unusable."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(inputs)
        except RuntimeError as error:
            return error
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return None


@contextmanager
def _undone(owner: nn.Module, device: torch.device) -> Iterator[None]:
    """Updates inside leave no trace in the weights or the random state."""
    state = [tensor.detach() for tensor in (*owner.parameters(), *owner.buffers())]
    before = [tensor.clone() for tensor in state]
    try:
        with randomness_kept(device):
            yield
    finally:
        for tensor, value in zip(state, before, strict=True):
            tensor.copy_(value)


def _recorded(eager: Step, owner: nn.Module, example: Sequence[Tensor], name: str) -> Step:
    from torch.fx.experimental.proxy_tensor import make_fx

    state, names = [*owner.parameters(), *owner.buffers()], list[str]()

    def flat(*tensors: Tensor) -> list[Tensor]:
        # The recorder knows tensors by identity, so the owner's own use of its state reads these arguments.
        outputs = eager(tensors[len(state) :])
        names[:] = outputs
        return [value.clone() for value in outputs.values()]

    token = _recording.set(True)
    try:
        with _undone(owner, example[0].device):
            graph = make_fx(flat)(*state, *example)
    finally:
        _recording.reset(token)
    # Each argument costs time to compile and to pass, and one schedule leaves much of the state alone.
    used = []
    for tensor, node in zip(state, list(graph.graph.nodes), strict=False):
        if node.users:
            used.append(tensor.detach())
        else:
            graph.graph.erase_node(node)
    for node in graph.graph.nodes:
        node.meta.clear()
    graph.recompile()
    with _undone(owner, example[0].device), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        run = _build(graph, [*used, *example], name)
    return lambda tensors: dict(zip(names, run([*used, *(t.contiguous() for t in tensors)]), strict=True))


def _build(
    graph: torch.fx.GraphModule, inputs: list[Tensor], name: str
) -> Callable[[list[Tensor]], list[Tensor]]:
    from torch import _inductor as inductor
    from torch._inductor.package import package_aoti

    if inputs[0].is_cuda:
        kernels = inductor.compile(graph, list(inputs), GPU_OPTIONS)
        return lambda tensors: kernels(*tensors)

    constants = [constant.tolist() for constant in graph.buffers()]
    layout = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs]
    machine = (torch.__version__, sorted(torch.cpu.get_capabilities().items()), torch.get_num_threads())
    digest = hashlib.sha256(repr((graph.code, constants, layout, machine, CPU_OPTIONS)).encode()).hexdigest()
    library = Path(
        os.environ.get("XDG_CACHE_HOME", "~/.cache"), "canter", "compiled", f"{digest}.pt2"
    ).expanduser()
    library.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock")):  # of a sweep's jobs, one compiles and the rest wait
        if not library.exists():
            log.info(f"Compiling the {name}. This takes up to a minute, once for these settings.")
            files = inductor.aot_compile(graph, tuple(inputs), options=CPU_OPTIONS)
            archive = io.BytesIO()
            package_aoti(archive, files)  # type: ignore[arg-type]
            write_atomic(library, archive.getvalue())
    return inductor.aoti_load_package(library, run_single_threaded=True).loader.run
