"""What both ends share: the messages of learner.proto, and the limits."""

from typing import Any

from canter.utils.errors import require

grpc: Any = require("grpc", "remote")
require("grpc_tools", "remote")
messages, services = grpc.protos_and_services("canter/remote/learner.proto")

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
