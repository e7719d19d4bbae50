"""Turning a step on tensors into one compiled library, or into a CUDA graph.

To compile, one call is recorded as a graph of tensor operations: forward, backward, optimisers and targets.
Inductor, the backend of torch.compile, turns it into a library that runs with no Python in between, which
halves the time of a small agent's update. Libraries are cached, so only the first run of a kind waits.
"""

import hashlib
import io
import logging
import os
import warnings
import zipfile
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path

import filelock
import torch
from torch import Tensor, nn

from canter.agents.common.tracing import undone
from canter.utils import signals
from canter.utils.devices import has_compiler
from canter.utils.files import write_atomic

log = logging.getLogger(__name__)

Step = Callable[[Sequence[Tensor]], Sequence[Tensor]]

CPU_OPTIONS = {
    "fallback_random": True,  # torch's own generator is the faster one for rows as short as actions
    "cpp.vec_isa_ok": True,  # skips seconds of trial builds; a compiler that cannot do it fails the real one
    "aot_inductor.package": True,
    # The wrapper only calls the kernels. Optimising it would double the wait and gain nothing.
    "aot_inductor.compile_wrapper_opt_level": "O0",
}
GPU_OPTIONS = {
    "deterministic": True,  # or timing picks the kernels
    "triton.mix_order_reduction": False,  # it can give wrong LayerNorm gradients (pytorch/pytorch#193061)
}

_recording = ContextVar("recording", default=False)
is_recording = _recording.get


def compiled(plain: Step, owner: nn.Module, example: Sequence[Tensor], name: str) -> Step:
    if not has_compiler():
        log.warning(f"{name} cannot be compiled without a C++ compiler, so it runs as it is.")
        return plain
    try:
        with signals.interruptible():
            return _recorded(plain, owner, example, name)
    except Exception as error:
        log.warning(f"{name} cannot be compiled here, so it runs as it is. {error!r:.500}")
        return plain


def captured(step: Step, owner: nn.Module, inputs: Sequence[Tensor], name: str) -> Step:
    """`step` as a CUDA graph, which keeps `inputs` to copy its arguments into."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), undone(owner):
        step(inputs)  # libraries set themselves up on first use, which cannot be captured
        obstacle = _waits_for_the_gpu(step, inputs)
    torch.cuda.current_stream().wait_stream(stream)
    if obstacle:
        log.warning(f"{name} cannot be a CUDA graph, so it runs as it is: {obstacle}")
        return step
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = step(inputs)

    def replay(tensors: Sequence[Tensor]) -> list[Tensor]:
        for static, tensor in zip(inputs, tensors, strict=True):
            static.copy_(tensor, non_blocking=True)
        graph.replay()
        return [output.clone() for output in outputs]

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


def _recorded(plain: Step, owner: nn.Module, example: Sequence[Tensor], name: str) -> Step:
    from torch.fx.experimental.proxy_tensor import make_fx

    state = [*owner.parameters(), *owner.buffers()]

    def flat(*tensors: Tensor) -> list[Tensor]:
        # The recorder knows tensors by identity, so the owner's own use of its state reads these arguments.
        return [output.clone() for output in plain(tensors[len(state) :])]

    token = _recording.set(True)
    try:
        with undone(owner):
            graph = make_fx(flat)(*state, *example)
    finally:
        _recording.reset(token)
    # Each argument costs time to compile and to pass, and one step leaves much of the state alone.
    used = []
    for tensor, node in zip(state, list(graph.graph.nodes), strict=False):
        if node.users:
            used.append(tensor.detach())
        else:
            graph.graph.erase_node(node)
    for node in graph.graph.nodes:
        node.meta.clear()
    graph.recompile()
    with undone(owner), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        run = _build(graph, [*used, *example], name)
    return lambda tensors: run([*used, *(tensor.contiguous() for tensor in tensors)])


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
        if not _is_whole(library):
            log.info(f"Compiling {name}. This takes up to a minute, once for these settings.")
            has_tables = hasattr(inductor.config.aot_inductor, "enable_line_tables")  # which torch 2.11 lacks
            quick = {"aot_inductor.enable_line_tables": False} if has_tables else {}
            files = inductor.aot_compile(graph, tuple(inputs), options=CPU_OPTIONS | quick)
            archive = io.BytesIO()
            package_aoti(archive, files)  # type: ignore[arg-type]
            write_atomic(library, archive.getvalue())
    return inductor.aoti_load_package(library, run_single_threaded=True).loader.run


def _is_whole(library: Path) -> bool:
    try:
        with zipfile.ZipFile(library) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False
