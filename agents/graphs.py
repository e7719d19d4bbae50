"""Running an agent's `learn` as it is written, as one compiled graph, or as a CUDA graph.

To compile, one call is recorded as a graph of tensor operations: forward, backward, optimisers and targets.
Inductor, the backend of torch.compile, turns it into a library that runs with no Python in between, which
halves the time of a small agent's update. Libraries are cached, so only the first run of a kind waits.
"""

import hashlib
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import torch
from torch import Tensor

from canter.utils import signals
from canter.utils.devices import has_compiler
from canter.utils.files import write_atomic

if TYPE_CHECKING:
    from canter.agents.base import Agent, Batch, Metrics

log = logging.getLogger(__name__)

# From a batch's tensors to metrics.
Step = Callable[[Sequence[Tensor]], "Metrics"]

_recording = ContextVar("recording", default=False)
is_recording = _recording.get


class Graphs:
    """Keeps one step for each schedule that the agent asks for."""

    def __init__(self, agent: "Agent") -> None:
        self.agent = agent
        self._steps: dict[tuple[Any, ...], Step] = {}

    def run(self, batch: "Batch", schedule: dict[str, bool]) -> "Metrics":
        tensors = batch.tensors()
        key = (*schedule.values(), *batch.observation, *(tensor.shape for tensor in tensors))
        if key not in self._steps:
            self._steps[key] = self._prepare(batch, schedule)
        return self._steps[key](tensors)

    def _prepare(self, batch: "Batch", schedule: dict[str, bool]) -> Step:
        agent, example = self.agent, batch.tensors()

        def eager(tensors: Sequence[Tensor]) -> "Metrics":
            metrics = agent.learn(batch.with_tensors(tensors), **schedule)
            return {name: value.detach() for name, value in metrics.items()}

        step: Step = eager
        if agent.cfg.compile and not has_compiler():
            log.warning("The update cannot be compiled without a C++ compiler, so it runs as it is.")
        elif agent.cfg.compile:
            try:
                with signals.interruptible():
                    step = _compiled(agent, eager, example)
            except Exception as error:
                log.warning(f"The update cannot be compiled here, so it runs as it is. {str(error)[:500]}")
        return _captured(agent, step, example) if agent.cfg.cuda_graphs else step


@contextmanager
def _undone(agent: "Agent") -> Iterator[None]:
    """Updates inside leave no trace in the weights or the random state."""
    state = [tensor.detach() for tensor in (*agent.parameters(), *agent.buffers())]
    before = [tensor.clone() for tensor in state]
    try:
        with torch.random.fork_rng([] if agent.device.type == "cpu" else [agent.device]):
            yield
    finally:
        for tensor, value in zip(state, before, strict=True):
            tensor.copy_(value)


def _compiled(agent: "Agent", eager: Step, example: Sequence[Tensor]) -> Step:
    from torch.fx.experimental.proxy_tensor import make_fx

    state, names = [*agent.parameters(), *agent.buffers()], list[str]()

    def flat(*tensors: Tensor) -> list[Tensor]:
        # The recorder knows tensors by identity, so the agent's own use of its state reads these arguments.
        metrics = eager(tensors[len(state) :])
        names[:] = metrics
        return [value.clone() for value in metrics.values()]

    example = [tensor.clone(memory_format=torch.contiguous_format) for tensor in example]
    token = _recording.set(True)
    try:
        with _undone(agent):
            graph = make_fx(flat)(*state, *example)
    finally:
        _recording.reset(token)
    for node in graph.graph.nodes:
        node.meta.clear()
    plain = [tensor.detach() for tensor in state]
    with _undone(agent), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        run = _build(graph, [*plain, *example])
    return lambda tensors: dict(zip(names, run([*plain, *(t.contiguous() for t in tensors)]), strict=True))


def _build(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
    from torch import _inductor as inductor
    from torch._inductor.package import package_aoti

    if inputs[0].is_cuda:
        compiled = inductor.compile(graph, list(inputs))
        return lambda tensors: compiled(*tensors)

    constants = [constant.tolist() for constant in graph.buffers()]
    layout = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs]
    machine = (torch.__version__, sorted(torch.cpu.get_capabilities().items()), torch.get_num_threads())
    digest = hashlib.sha256(repr((graph.code, constants, layout, machine)).encode()).hexdigest()
    library = Path(
        os.environ.get("XDG_CACHE_HOME", "~/.cache"), "canter", "compiled", f"{digest}.pt2"
    ).expanduser()
    library.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock")):  # of a sweep's jobs, one compiles and the rest wait
        if not library.exists():
            log.info("Compiling the update. This takes a minute or two, once for these settings.")
            files = inductor.aot_compile(graph, tuple(inputs), options={"aot_inductor.package": True, "aot_inductor.compile_wrapper_opt_level": "O0"})
            archive = io.BytesIO()
            package_aoti(archive, files)  # type: ignore[arg-type]
            write_atomic(library, archive.getvalue())
    return inductor.aoti_load_package(library, run_single_threaded=True).loader.run


def _captured(agent: "Agent", step: Step, example: Sequence[Tensor]) -> Step:
    inputs, graph, side = [tensor.clone() for tensor in example], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with _undone(agent):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # libraries set themselves up on first use, which cannot be captured
            for _ in range(3):
                step(inputs)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            metrics = step(inputs)
            outputs = torch.stack([value.float() for value in metrics.values()])

    def replay(tensors: Sequence[Tensor]) -> "Metrics":
        for static, tensor in zip(inputs, tensors, strict=True):
            static.copy_(tensor)
        graph.replay()
        return dict(zip(metrics, outputs.clone(), strict=True))

    return replay
