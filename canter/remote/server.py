"""The learner's gRPC server. Its threads check and store what arrives; they never touch the agent."""

import dataclasses
import hmac
import json
import logging
import shlex
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from canter.cfgs.train import TrainConfig
from canter.remote import pieces
from canter.remote.access import TOKEN_FILE, learner_identity, split_address
from canter.remote.inbox import Full, Inbox
from canter.remote.local import LocalActors
from canter.remote.pieces import Refused
from canter.remote.protocol import KEEPALIVE, MAX_MESSAGE_BYTES, PROTOCOL, grpc, messages
from canter.remote.settings import Robot, for_actors
from canter.utils.errors import CanterError
from canter.utils.files import write_atomic
from canter.utils.spec import Spec

log = logging.getLogger(__name__)

THREADS, MAX_CALLS = 32, 1024
PRESENT_SECONDS = 10  # an actor counts as present for this long after its last call
Code = grpc.StatusCode


class Server(grpc.GenericRpcHandler):
    def __init__(self, cfg: TrainConfig) -> None:
        """Takes the port at once, so that a clash is found before the run folder is made."""
        self.cfg, self.run_dir = cfg, Path(str(cfg.run_dir))
        if cfg.capture_train_video:
            raise CanterError("A learner cannot film its actors. Set capture_train_video=false.")
        host, port = split_address(cfg.learner.listen or "0", "learner.listen")
        # The loop's thread replaces these, each as a whole.
        self.spec: Spec | None = None
        self.inbox: Inbox | None = None
        self.weights = messages.Weights()
        self.uniform, self.owed_decisions = False, 0
        self.robot: Robot | None = None  # the first that an actor offered
        self.refusals, self._started = 0, False
        self._present: dict[str, float] = {}
        self._lock = threading.Lock()
        self.local_actors = LocalActors(cfg)
        options = {**KEEPALIVE, "grpc.max_receive_message_length": MAX_MESSAGE_BYTES, "grpc.so_reuseport": 0}
        self._pool = ThreadPoolExecutor(THREADS, "learner")
        self._server = grpc.server(self._pool, [self], None, list(options.items()), MAX_CALLS)
        self._access, self._key = learner_identity(self.run_dir)
        credentials = grpc.ssl_server_credentials([(self._key, self._access.certificate.encode())])
        try:
            port = self._server.add_secure_port(f"{host}:{port}", credentials)
        except RuntimeError:
            raise CanterError(
                f"Cannot listen at learner.listen={self.cfg.learner.listen}: the port is taken, or the host is "
                "not this machine. Port 0 takes a free one."
            ) from None
        host = socket.gethostname() if host in ("0.0.0.0", "[::]") else host
        self.address = self._access.address = f"{host}:{port}"

    def start(self) -> None:
        if not self._started:
            self._started = True
            self.run_dir.mkdir(parents=True, exist_ok=True)
            self._server.start()
            self._access.write(self.run_dir, self._key)

    @property
    def invitation(self) -> str:
        own, run = shlex.join(self.local_actors.settings), shlex.quote(str(self.run_dir))
        return (
            f"Listening at {self.address}. Start an actor with: canter actor {run} {own}\n"
            f"On another machine, copy {self._access.token_file} and run: canter actor {self.address} {own}"
        )

    def meet_robot(self) -> Robot:
        """A learner never opens a real robot. The first actor describes it, and the run folder remembers."""
        path = self.run_dir / "robot.json"
        if (self.run_dir / "config.yaml").exists() and path.exists():
            return Robot.parse(path.read_text(), None)
        self.start()
        print(f"Waiting for the first actor to describe the robot.\n{self.invitation}", flush=True)
        self.local_actors.start()
        while self.robot is None:
            self.local_actors.check()
            time.sleep(0.1)
        write_atomic(path, self.robot.dump().encode())
        return self.robot

    def service(self, call: Any) -> Any:
        """gRPC asks this before it reads a message, so a stranger's is never read."""
        metadata = dict(call.invocation_metadata)
        shown = metadata.get("authorization", "").encode(errors="replace")
        if not hmac.compare_digest(shown, f"Bearer {self._access.token}".encode()):
            return self._turn_away(Code.UNAUTHENTICATED, f"The token is wrong. Use this run's {TOKEN_FILE}.")
        if (version := metadata.get("canter-protocol")) != PROTOCOL:
            reason = f"The actor's protocol version is {version!r:.20}, the learner's '{PROTOCOL}'. Upgrade the older."
            return self._turn_away(Code.FAILED_PRECONDITION, reason)
        methods: dict[str, tuple[Any, Callable[[Any], Any]]] = {
            "/canter.Learner/Join": (messages.Offer, self._join),
            "/canter.Learner/Push": (messages.Steps, self._push),
            "/canter.Learner/Pull": (messages.WeightsRequest, lambda request: self.weights),
        }
        if call.method not in methods:
            return None
        return grpc.unary_unary_rpc_method_handler(
            lambda data, context: self._answer(*methods[call.method], data, context)
        )

    def _turn_away(self, code: Any, reason: str) -> Any:
        return grpc.stream_unary_rpc_method_handler(lambda _, context: self._refuse(context, code, reason))

    def _refuse(self, context: Any, code: Any, reason: str) -> None:
        self.refusals += 1
        if self.refusals <= 16 or self.refusals.bit_count() == 1:  # so that nobody can flood the log
            log.warning(f"Refusal {self.refusals}, of {context.peer()}: {reason}")
        context.abort(code, reason)

    def _answer(self, kind: Any, method: Callable[[Any], Any], data: bytes, context: Any) -> Any:
        from google.protobuf.message import DecodeError

        try:
            return method(kind.FromString(data)).SerializeToString()
        except DecodeError:
            self._refuse(
                context, Code.INVALID_ARGUMENT, "The message is cut off, or not one of learner.proto."
            )
        except Refused as error:
            self._refuse(context, Code.INVALID_ARGUMENT, str(error))
        except (Full, OSError) as error:  # the actor keeps the steps, and tries again
            self._refuse(context, Code.UNAVAILABLE, str(error))

    def _join(self, offer: Any) -> Any:
        if offer.robot and self.spec is None and self.robot is None:
            self.robot = Robot.parse(offer.robot, self.cfg.agent.obs_types)
        spec = "" if self.spec is None else json.dumps(dataclasses.asdict(self.spec))
        return messages.Settings(config=json.dumps(for_actors(self.cfg)), spec=spec)

    def _push(self, steps: Any) -> Any:
        inbox, spec, piece = self.inbox, self.spec, steps.piece
        if inbox is None or spec is None:
            raise Full("The learner is still starting.")
        if piece:
            finished = not inbox.put(pieces.check(piece, spec, self.cfg.env.action_repeat), piece)
        else:
            finished = inbox.wanted <= 0
        with self._lock:
            self._present[steps.actor[:16]] = -PRESENT_SECONDS if finished else time.monotonic()
        lead = self.owed_decisions + inbox.waiting_steps
        return messages.Status(finished=finished, uniform=self.uniform, lead=lead, weights=self.weights.name)

    def present(self) -> list[str]:
        """The actors that are calling, and have not been told that the run is over."""
        with self._lock:
            now = time.monotonic()
            self._present = {actor: at for actor, at in self._present.items() if now - at < PRESENT_SECONDS}
            return list(self._present)

    def close(self) -> None:
        self.local_actors.close()
        if not self._started:
            self._server.start()  # or gRPC would keep the port
        self._server.stop(grace=1).wait()
        self._pool.shutdown()
