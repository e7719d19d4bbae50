"""A device that is not the CPU, for machines without a GPU. Importing this registers it for good.

Its tensors are plain `torch.Tensor`s whose storage claims the device `fake` and points at host memory. Each
operation checks its arguments' devices by CUDA's rules, and then runs the CPU's kernel on that memory.
"""

import functools

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def synchronize(self, device=None):
        pass


_setup_privateuseone_for_python_backend("fake", _Backend())
FAKE, CPU = torch.device("fake", 0), torch.device("cpu")

aten, Key = torch.ops.aten, torch._C.DispatchKey
_CPU_KERNEL = torch._C.DispatchKeySet(Key.CPU)
_COPIES = ("aten::copy_", "aten::_to_copy", "aten::_foreach_copy_")
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
# Like views, these touch no data, so the CPU's kernel serves any device.
_METADATA = ("aten::set_", "aten::is_set_to")


def _like(tensor, blank, storage):
    setter = aten.set_.source_Storage_storage_offset
    return setter.redispatch(
        _CPU_KERNEL, blank, storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _claiming(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), FAKE, memory.nbytes())
    storage.host = memory
    return storage


def _clone(storage, plain=torch.UntypedStorage.clone):
    """For `copy.deepcopy`, since the device has no allocator."""
    return _claiming(plain(storage.host)) if storage.device == FAKE else plain(storage)


def _on_device(tensor):
    storage = _claiming(tensor.untyped_storage())
    return _like(tensor, torch._C._acc.create_empty_tensor((0,), tensor.dtype), storage)


def _on_host(tensor):
    return _like(tensor, torch.empty(0, dtype=tensor.dtype, device=CPU), tensor.untyped_storage().host)


def _mapped(value, change):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(item, change) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _check(op, args, fakes, strays):
    """CUDA takes from the CPU only indices, and single numbers that it does not write to."""
    name = op._schema.name
    if name in _INDEXING and not args[0].is_cpu:
        strays = [stray for stray in strays if not any(stray is index for index in args[1])]
    takes_numbers = (
        torch.Tag.pointwise in op.tags or name in _INDEXING or "fill" in name or "_foreach" in name
    )
    is_written = op._schema.is_mutable and any(stray is args[0] for stray in strays)
    if fakes and strays and (is_written or not takes_numbers or any(stray.dim() for stray in strays)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {FAKE} and cpu!")


def _run(op, *args, **kwargs):
    originals, fakes, strays = {}, [], []

    def unwrap(tensor):
        (strays if tensor.is_cpu else fakes).append(tensor)
        host = tensor if tensor.is_cpu else _on_host(tensor)
        originals[id(host)] = tensor
        return host

    def wrap(host):
        if (original := originals.get(id(host))) is None:
            return host if leaves else _on_device(host)
        if original.shape != host.shape:  # an `out` argument that the kernel resized
            _like(host, original, _on_device(host).untyped_storage())
        return original

    name, target = op._schema.name, kwargs.get("device")
    leaves = target is not None and target.type == "cpu"
    host_args, host_kwargs = _mapped(args, unwrap), {k: _mapped(v, unwrap) for k, v in kwargs.items()}
    if name not in _COPIES:
        _check(op, args, fakes, strays)
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'fake' device type for generator but found 'cpu'")
    if target is not None:
        host_kwargs["device"] = CPU
    if "non_blocking" in kwargs:
        host_kwargs["non_blocking"] = False
    return _mapped(op(*host_args, **host_kwargs), wrap)


def _register():
    library, has_kernel = (
        torch.library.Library("aten", "IMPL"),
        torch._C._dispatch_has_kernel_for_dispatch_key,
    )
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        if space != "aten" or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        reshapes = torch.Tag.inplace_view in op.tags and "resize" not in name
        if op.is_view or reshapes or op._schema.name in _METADATA:
            if has_kernel(full_name, "CPU"):
                library.impl(op, functools.partial(op.redispatch, _CPU_KERNEL), "PrivateUse1")
        elif has_kernel(full_name, "CPU") or has_kernel(full_name, "CompositeExplicitAutograd"):
            library.impl(op, functools.partial(_run, op), "PrivateUse1")
    return library


_LIBRARY = _register()
torch.UntypedStorage.clone = _clone
