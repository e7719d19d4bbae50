"""What `auto` means on this machine, and its memory."""

import ctypes
import os
import platform
import random
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from canter.utils.errors import CanterError


def pick_device(name: str) -> str:
    """`cuda` also means ROCm, whose builds of torch use that name, and the CPU where there is no GPU."""
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise CanterError(f"Unknown device '{name}'. Choose from: cpu, cuda, cuda:N.")
    if name == "cuda" and not torch.cuda.is_available():
        if os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
            raise CanterError(
                f"This job was given a GPU, but torch {torch.__version__} cannot use it. Install the build of torch "
                "for that GPU, or set device=cpu."
            )
        return "cpu"
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise CanterError(f"device={name} does not exist: this machine has {torch.cuda.device_count()} GPUs.")
    return name


def device_of(module: torch.nn.Module) -> torch.device:
    return next(chain(module.parameters(), module.buffers()), torch.empty(0)).device


def generators(device: torch.device) -> dict[str, torch.Generator]:
    """torch's global random generators for the CPU and for `device`."""
    if device.type != "cuda":
        return {"cpu": torch.default_generator}
    index = torch.cuda.current_device()  # which also starts CUDA
    gpu = torch.cuda.default_generators[index if device.index is None else device.index]
    return {"cpu": torch.default_generator, "cuda": gpu}


@contextmanager
def randomness_kept(device: torch.device, unless_successful: bool = False) -> Iterator[None]:
    """torch's draws inside leave its later ones as they would have been."""
    states = [(generator, generator.get_state()) for generator in generators(device).values()]
    try:
        yield
        if unless_successful:
            states.clear()
    finally:
        for generator, state in states:
            generator.set_state(state)


def random_state(device: torch.device) -> dict[str, Any]:
    """Of every global generator that an agent may draw from: torch's, NumPy's and Python's."""
    states: dict[str, Any] = {kind: generator.get_state() for kind, generator in generators(device).items()}
    kind, key, *rest = np.random.get_state()
    version, numbers, gaussian = random.getstate()
    return states | {"numpy": (kind, np.int64(key), *rest), "python": (version, np.int64(numbers), gaussian)}


def set_random_state(states: Mapping[str, Any], device: torch.device) -> None:
    """Those that `states` lacks stay as they are, since a run may have moved to or from a GPU."""
    for kind, generator in generators(device).items():
        if kind in states:
            generator.set_state(states[kind])
    if "numpy" in states:
        np.random.set_state(states["numpy"])
        version, numbers, gaussian = states["python"]
        random.setstate((version, tuple(numbers.tolist()), gaussian))


@contextmanager
def own_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Draws inside are the same every time, and leave those outside as they would have been."""
    before = random_state(device)
    for generator in generators(device).values():
        generator.manual_seed(seed)
    np.random.seed(np.random.SeedSequence(seed).generate_state(2))
    random.seed(seed)
    try:
        yield
    finally:
        set_random_state(before, device)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def fetch(tensor: torch.Tensor) -> Callable[[], np.ndarray]:
    """Starts a copy to the CPU. The result waits for that alone, and not for what the GPU was given since."""
    if not tensor.is_cuda:
        return tensor.cpu().numpy
    copy, arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(tensor.device))

    def wait() -> np.ndarray:
        arrived.synchronize()
        return copy.numpy().copy()  # which frees the pinned memory

    return wait


def has_fast_bf16(device: str) -> bool:
    if device != "cpu":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "c++")) is not None


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """glibc hands large blocks back to the kernel, whose page faults can then take half of an update's time."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(trim_threshold, 2**30)
    libc.mallopt(mmap_threshold, 2**25)  # the most that older versions take
    libc.mallopt(mmap_threshold, 2**28)
    try:
        yield
    finally:  # the values at which glibc arrives by itself once it has seen large blocks
        libc.mallopt(trim_threshold, 2**26)
        libc.mallopt(mmap_threshold, 2**25)
        libc.malloc_trim(0)


def memory_limit() -> int:
    """The machine's memory, or less where Slurm or a container limits this process's cgroup."""
    limits = [psutil.virtual_memory().total]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        folder = Path("/sys/fs/cgroup", controller, group.lstrip("/"))
        files = [
            f / name for f in (folder, *folder.parents) for name in ("memory.max", "memory.limit_in_bytes")
        ]
        limits += [
            int(text) for file in files if file.exists() and (text := file.read_text().strip()) != "max"
        ]
    return min(limits)
