"""Weights as safetensors files."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from canter.agents.common.attributes import Attributes
from canter.runs.packing import pack, unpack
from canter.runs.run import FORMAT_VERSION, check_version
from canter.utils.devices import device_of
from canter.utils.errors import CanterError

METADATA = {"format_version": str(FORMAT_VERSION)}
ATTRIBUTES = "$attributes"  # JSON among a policy's weights. The keys of its tensors start with this too.


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its `state_dict()`, without the sizes and devices that a TorchRL loss lists among its weights."""
    return {key: value for key, value in module.state_dict().items() if isinstance(value, Tensor)}


def policy_tensors(attributes: Attributes) -> dict[str, Tensor]:
    """A policy's weights, and the values that training has given its other attributes."""
    entries = [entry for entry in attributes.state() if "value" in entry and entry["path"][-1] != "training"]
    weights, arrays = tensors_of(attributes.owner), dict[str, Tensor]()
    if entries:
        text = bytearray(json.dumps(pack(entries, arrays)).encode())
        weights[ATTRIBUTES] = torch.frombuffer(text, dtype=torch.uint8)
    return weights | {ATTRIBUTES + key: array for key, array in arrays.items()}


def without_attributes(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in weights.items() if not key.startswith(ATTRIBUTES)}


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """A tensor that goes by several names is written under each, which safetensors allows only for copies."""
    seen, own = set[int](), {}
    for key, value in tensors.items():
        value = value.detach().cpu().contiguous()
        address = value.untyped_storage().data_ptr()
        own[key] = value.clone() if address in seen else value
        seen.add(address)
    return safetensors.torch.save(own, METADATA)


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            check_version((file.metadata() or {}).get("format_version"), path)
        return safetensors.torch.load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise CanterError(f"Cannot read the weights in {path}: {error}") from None


def load_weights(module: nn.Module, weights: dict[str, Tensor], source: Path | str) -> None:
    """Load all of `module`'s state; a missing, extra or misshapen tensor is an error."""
    try:
        others = {key: value for key, value in module.state_dict().items() if not isinstance(value, Tensor)}
        module.load_state_dict(others | without_attributes(weights))
    except RuntimeError as error:
        first_problem = str(error).splitlines()[1].strip()[:300]
        raise CanterError(f"The weights in {source} do not fit this agent and env. {first_problem}") from None
    if ATTRIBUTES in weights:
        arrays = {key.removeprefix(ATTRIBUTES): value for key, value in weights.items()}
        entries = json.loads(weights[ATTRIBUTES].numpy().tobytes())
        Attributes(module).restore(unpack(entries, arrays, device_of(module)))
