"""What `auto` means on this machine."""

import os
import shutil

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
        return "cpu"
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise CanterError(f"device={name} does not exist: this machine has {torch.cuda.device_count()} GPUs.")
    return name


def has_fast_bf16(device: str) -> bool:
    if device != "cpu":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "c++")) is not None
