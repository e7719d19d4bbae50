"""What both ends share: the messages of learner.proto, and the limits."""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from canter.utils.errors import require

grpc: Any = require("grpc", "remote")
require("grpc_tools", "remote")


def _message_classes() -> Any:
    """`grpc.protos` would fail on any accent in `sys.path`."""
    from google.protobuf import descriptor_pb2, message_factory
    from grpc_tools import protoc

    with tempfile.NamedTemporaryFile() as out:
        protoc.main(["protoc", f"-I{Path(__file__).parent}", f"-o{out.name}", "learner.proto"])
        files = descriptor_pb2.FileDescriptorSet.FromString(out.read()).file
    return SimpleNamespace(**{kind.__name__: kind for kind in message_factory.GetMessages(files).values()})


messages = _message_classes()
REPLIES = {"Join": messages.Settings, "Push": messages.Status, "Pull": messages.Weights}

PROTOCOL = "1"
MAX_MESSAGE_BYTES = 2**26  # to the learner
MAX_WEIGHTS_BYTES = 2**30  # from it
CALL_SECONDS = 120
# Pings find a peer that froze, or vanished without closing its connection.
KEEPALIVE = {
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
}
