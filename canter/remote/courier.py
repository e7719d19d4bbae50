"""The thread that does all of an actor's waiting: it sends the spool, and fetches the newest weights."""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from canter.remote.link import Absent, Link
from canter.remote.pieces import Refused
from canter.remote.protocol import messages
from canter.remote.spool import Spool
from canter.runs.weights import without_attributes
from canter.utils.errors import CanterError

log = logging.getLogger(__name__)

SEND_SECONDS = 0.5
PIECES_PER_TURN = 16  # so that a long backlog does not hold up new weights


class Courier(threading.Thread):
    def __init__(self, link: Link, spool: Spool, policy: Mapping[str, Tensor]) -> None:
        super().__init__(name="courier", daemon=True)
        self.link, self.spool = link, spool
        self.status = messages.Status()
        self.weights: deque[tuple[int, dict[str, Tensor]]] = deque(maxlen=1)  # with their update
        self.error: BaseException | None = None
        self.connected, self.acknowledged = True, 0
        self.wake = threading.Event()
        self._shapes = {key: (tensor.shape, tensor.dtype) for key, tensor in policy.items()}
        self._have, self._closing = 0, False

    def run(self) -> None:
        try:
            while not (self._closing or self.status.finished):
                self.wake.clear()
                self.spool.flush()
                self._turn()
                if not (self.connected and self.spool.files):
                    self.wake.wait(SEND_SECONDS)
        except BaseException as error:
            self.error = error

    def _turn(self) -> None:
        try:
            for _ in range(min(max(len(self.spool.files), 1), PIECES_PER_TURN)):
                self._push()
            if self.status.weights != self._have and not self.status.finished:
                self._pull()
        except Absent as reason:
            if self.connected and not self._closing:
                log.warning(f"The learner is away, so steps are kept in {self.spool.folder}. {reason}")
            self.connected = False
        else:
            if not self.connected:
                log.info("The learner is back.")
            self.connected = True

    def _push(self) -> None:
        spool = self.spool
        piece = spool.files[0].read_bytes() if spool.files else b""
        try:
            self.status = self.link.call("Push", messages.Steps(actor=spool.actor, piece=piece))
        except Refused:
            if piece:  # or it would stop the next actor too
                spool.remove_first(set_aside=True)
            raise
        if piece and not self.status.finished:
            self.acknowledged += spool.remove_first()

    def _pull(self) -> None:
        reply = self.link.call("Pull", messages.WeightsRequest())
        if not reply.name:
            return
        try:
            policy = safetensors.torch.load(reply.policy)
        except SafetensorError:
            raise CanterError("The learner's weights are cut off, or not safetensors.") from None
        if {
            key: (each.shape, each.dtype) for key, each in without_attributes(policy).items()
        } != self._shapes:
            raise CanterError(
                "The learner's weights do not fit this actor's agent. Use the same canter on both."
            )
        if not all(tensor.isfinite().all() for tensor in without_attributes(policy).values()):
            raise CanterError("The learner's weights hold NaN or infinity.")
        self._have = reply.name
        self.weights.append((reply.update, policy))

    def close(self, seconds: float = 5) -> None:
        """Put every step on disk, and deliver what can be delivered within `seconds`."""
        try:
            self.spool.flush()
            deadline = time.monotonic() + seconds
            while len(self.spool) and self.is_alive() and self.connected and time.monotonic() < deadline:
                self.wake.set()
                time.sleep(0.02)
        finally:
            self._closing = True
            self.wake.set()
            self.link.close()  # which ends a call in progress
            self.join()
