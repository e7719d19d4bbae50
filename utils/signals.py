"""Signals become a request to stop, which the loop honours where its state is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

# SIGUSR2 is submitit's warning of a time limit or preemption.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR2)
TICK_SECONDS = 5.0
GRACE_SECONDS = 15.0  # of a hang after a signal; Slurm kills 30 seconds after its SIGTERM


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. When `train` raises this, the run can be resumed."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.signal = number


@dataclass
class _State:
    received: int = 0
    at_once: bool = False
    waited: float = 0.0  # in the open `deadline`
    limit: float = 0.0
    thread: int | None = None  # the one that gets the ticks


_state = _State()


def received() -> int:
    """The signal that asked to stop, or 0."""
    return _state.received


def _handle(number: int, frame: FrameType | None) -> None:
    if _state.received == number == signal.SIGINT:  # a second Ctrl-C gets out of anything, a hang included
        raise KeyboardInterrupt
    _state.received = _state.received or number
    if _state.at_once:
        _state.at_once = False
        raise Interrupted(number)


class Hung(BaseException):
    """A `deadline` has passed. A simulator's own `except Exception` must not swallow this."""


def _tick(number: int, frame: FrameType | None) -> None:
    _state.waited += TICK_SECONDS
    if _state.received and _state.waited >= GRACE_SECONDS:
        raise Interrupted(_state.received)
    if _state.waited >= _state.limit:
        raise Hung


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Within `deferred`, raise `Hung` after `seconds`. It counts ticks, so a suspended process is not hung."""
    if seconds is None or _state.thread != threading.get_ident():
        yield
        return
    _state.waited, _state.limit = 0.0, seconds
    signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS, TICK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def deferred() -> Iterator[None]:
    """Inside, signals only set `received`. Those that the user ignores, as with nohup, stay ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    always = signal.SIGINT, signal.SIGQUIT  # shells ignore these for `command &` without being asked
    wanted = [number for number in SIGNALS if number in always or signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, _handle) for number in wanted if is_main}
    ticking = is_main and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL  # or the timer is someone else's
    if ticking:
        previous[signal.SIGALRM], _state.thread = signal.signal(signal.SIGALRM, _tick), threading.get_ident()
    try:
        yield
    finally:
        if ticking:
            _state.thread = None
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _state.received = 0


@contextmanager
def interruptible() -> Iterator[None]:
    """For long work that changes no training state: inside, a signal raises `Interrupted` at once."""
    if _state.received:
        raise Interrupted(_state.received)
    before, _state.at_once = _state.at_once, True
    try:
        yield
    except Exception:
        if _state.received:  # Ctrl-C also reaches child processes, whose death then looks like an error
            raise Interrupted(_state.received) from None
        raise
    finally:
        _state.at_once = before
