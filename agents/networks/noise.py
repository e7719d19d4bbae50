"""Random numbers for the rows of a batch that do not depend on how many processes share it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

_alone = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Draw as if there were no other ranks, as in validation."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def per_row(draw: Callable[..., Tensor], rows: int, *shape: int, **options: Any) -> Tensor:
    """`draw((rows, *shape))`. All ranks have one random state, so each draws for all and keeps its own rows."""
    rank, ranks = (
        (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() and not _alone.get() else (0, 1)
    )
    return draw(size=(ranks * rows, *shape), **options)[rank * rows : (rank + 1) * rows]


def normal_like(x: Tensor) -> Tensor:
    return per_row(torch.randn, *x.shape, device=x.device)


def dropout(x: Tensor, rate: float) -> Tensor:
    return (
        x * per_row(torch.rand, *x.shape, device=x.device).ge_(rate).div_(1 - rate).to(x.dtype) if rate else x
    )
