"""An actor's connection to its learner."""

import logging
from pathlib import Path
from typing import Any

from canter.remote.access import SERVER_NAME, TOKEN_FILE, Access, split_address
from canter.remote.pieces import Refused
from canter.remote.protocol import CALL_SECONDS, KEEPALIVE, MAX_WEIGHTS_BYTES, PROTOCOL, REPLIES, grpc
from canter.utils.errors import CanterError

log = logging.getLogger(__name__)

_OPTIONS = {
    **KEEPALIVE,
    "grpc.ssl_target_name_override": SERVER_NAME,
    "grpc.max_receive_message_length": MAX_WEIGHTS_BYTES,
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 1000,
}
_FINAL = ("UNAUTHENTICATED", "FAILED_PRECONDITION", "UNIMPLEMENTED")


class Absent(Exception):
    """The learner did not answer, or has no room. Try again."""


class Link:
    def __init__(self, token_file: Path, address: str | None = None) -> None:
        """Without `address`, follows the one in the token file, which a restarted learner may change."""
        self.token_file, self.follows = token_file, address is None
        self.access = Access.read(token_file)
        self._connect(address or self.access.address)

    def _connect(self, address: str) -> None:
        self.address = "{}:{}".format(*split_address(address, "the learner's address"))
        credentials = grpc.ssl_channel_credentials(self.access.certificate.encode())
        self._channel = grpc.secure_channel(f"dns:///{self.address}", credentials, list(_OPTIONS.items()))

    def call(self, method: str, request: Any, seconds: float = CALL_SECONDS) -> Any:
        metadata = ("authorization", f"Bearer {self.access.token}"), ("canter-protocol", PROTOCOL)
        try:
            call = self._channel.unary_unary(f"/canter.Learner/{method}", None, REPLIES[method].FromString)
            return call(request.SerializeToString(), seconds, metadata)
        except grpc.RpcError as error:
            code, reason = error.code().name, "".join(filter(str.isprintable, error.details() or ""))[:500]
        if code == "INVALID_ARGUMENT":
            raise Refused(f"The learner refused: {reason}")
        if code in _FINAL or "larger than max" in reason:
            raise CanterError(f"The learner refused: {reason}")
        if self.follows and self.token_file.exists() and (now := Access.read(self.token_file)) != self.access:
            if now.run != self.access.run:
                raise CanterError(f"{self.token_file.parent} now holds another run. Start this actor again.")
            self.close()
            self.access = now
            self._connect(now.address)
        elif "CERTIFICATE_VERIFY_FAILED" in reason:
            raise CanterError(f"The server at {self.address} is not the learner of this {TOKEN_FILE}.")
        raise Absent(reason)

    def close(self) -> None:
        self._channel.close()
