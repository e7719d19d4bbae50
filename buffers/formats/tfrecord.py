"""TFRecord files of tf.train.Example messages, without TensorFlow."""

import struct
from functools import cache
from pathlib import Path
from typing import Any

from canter.utils.errors import CanterError, require

MAX_RECORD_BYTES = 2**31  # protobuf's own limit


def _checksum(data: bytes) -> int:
    crc = require("google_crc32c", "data").value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def index_records(path: Path) -> list[tuple[int, int]]:
    """The offset and length of each record, as far as the file is whole."""
    records, size = [], path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while len(header := file.read(12)) == 12:
            length, checksum = struct.unpack("<QI", header)
            if checksum != _checksum(header[:8]) or length > min(size - file.tell() - 4, MAX_RECORD_BYTES):
                break
            records.append((file.tell(), length))
            file.seek(length + 4, 1)
    return records


def read_example(path: Path, offset: int, length: int) -> dict[str, Any]:
    """Each key's list of bytes, floats or integers."""
    with path.open("rb") as file:
        file.seek(offset)
        payload = file.read(length)
        if struct.unpack("<I", file.read(4))[0] != _checksum(payload):
            raise CanterError(f"{path} is damaged: the record at byte {offset - 12} fails its checksum.")
    entries = _example_class().FromString(payload).features.entries
    return {e.key: e.value.texts.items or e.value.floats.items or e.value.integers.items for e in entries}


@cache
def _example_class() -> Any:
    """The message's wire layout, in a pool of its own so that it cannot clash with TensorFlow's."""
    modules = ("descriptor_pb2", "descriptor_pool", "message_factory")
    descriptors, pools, factory = (require(f"google.protobuf.{name}", "data") for name in modules)
    layout = {
        "Texts": ["repeated bytes items"],
        "Floats": ["repeated float items"],
        "Integers": ["repeated int64 items"],
        "Value": ["optional Texts texts", "optional Floats floats", "optional Integers integers"],
        "Entry": ["optional string key", "optional Value value"],
        "Features": ["repeated Entry entries"],
        "Example": ["optional Features features"],
    }
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, fields in layout.items():
        described = file.message_type.add(name=message)
        for number, (label, kind, name) in enumerate(map(str.split, fields), 1):
            typed = {"type_name": f".{kind}"} if kind in layout else {"type": f"TYPE_{kind.upper()}"}
            described.field.add(name=name, number=number, label=f"LABEL_{label.upper()}", **typed)
    pool = pools.DescriptorPool()
    pool.Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
