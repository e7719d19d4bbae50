"""Signals become a request to stop, which the loop honours where its state is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

# SIGUSR2 is submitit's warning of a time limit or preemption.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR2)


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. When `train` raises this, the run can be resumed."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.signal = number


@dataclass
class _State:
    received: int = 0
    at_once: bool = False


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


@contextmanager
def deferred() -> Iterator[None]:
    """Inside, signals only set `received`. Those that the user ignores, as with nohup, stay ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    wanted = [number for number in SIGNALS if is_main and signal.getsignal(number) != signal.SIG_IGN]
    if is_main and signal.SIGINT not in wanted:  # shells ignore these for `command &` without being asked
        wanted += [signal.SIGINT, signal.SIGQUIT]
    previous = {number: signal.signal(number, _handle) for number in dict.fromkeys(wanted)}
    try:
        yield
    finally:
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
