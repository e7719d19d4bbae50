"""Marking the steps of an agent or a policy that may be recorded once and replayed."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])

MARKED: set[CodeType] = set()
active_graphs: ContextVar[Any] = ContextVar("active_graphs", default=None)  # see `Graphs.call`


def pure(method: Method) -> Method:
    """Let a method be compiled, or replayed as a CUDA graph, where the run's settings ask for that.

    It may depend only on its arguments, its module's parameters and buffers, and torch's random numbers, and may
    change only those. Tensors and floats among its arguments can vary freely. Each value of any other argument is
    recorded apart. The mark covers what the method calls, except what a subclass overrides.
    """
    MARKED.add(method.__code__)

    @functools.wraps(method)
    def marked(self: Any, *args: Any, **kwargs: Any) -> Any:
        graphs = active_graphs.get()
        if graphs is None or graphs.owner is not self:
            return method(self, *args, **kwargs)
        return graphs.run(method, args, kwargs)

    return marked  # type: ignore[return-value]


def is_marked(member: Any) -> bool:
    return getattr(getattr(member, "__wrapped__", None), "__code__", None) in MARKED


def is_recordable(kind: type) -> bool:
    """A class from outside canter inherits no marks until it makes one, or says `recordable = True`."""
    members = vars(kind)
    inherits = kind.__module__.startswith("canter.") or members.get("recordable", False)
    classes = kind.__mro__ if inherits else [kind]
    return any(is_marked(member) for each in classes for member in vars(each).values())
