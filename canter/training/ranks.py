"""The processes of one run under `accelerate launch` or `torchrun`. Alone, every method is trivial."""

import os
from datetime import timedelta

import torch
from torch import distributed as dist

from canter.utils.errors import CanterError, require

# The others wait for as long as rank 0 evaluates or saves. A rank that dies is noticed by its closed socket.
PATIENCE = timedelta(days=7)


class Ranks:
    def __init__(self, device: str) -> None:
        self.rank, self.count = 0, 1
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            on_cpu = device == "cpu"
            backend = {"backend": "gloo"} if on_cpu else {}
            state = require("accelerate", "distributed").PartialState(cpu=on_cpu, timeout=PATIENCE, **backend)
            self.rank, self.count = state.process_index, state.num_processes
            # Agreeing on the CPU never makes a GPU wait.
            self._group = dist.new_group(backend="gloo", timeout=PATIENCE)
        elif os.environ.get("ACCELERATE_USE_CPU") == "True" and "MASTER_ADDR" in os.environ:
            # Accelerate sets that address when it is asked for several processes.
            raise CanterError(
                "`accelerate launch --cpu` starts one process, whatever --num_processes says. "
                "For several, run: torchrun --nproc-per-node N train.py ... device=cpu"
            )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def highest(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks. Also a barrier."""
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def finish(self) -> None:
        """Waits for all. A thread of gloo's that still held a tensor as Python exits would abort the process."""
        if self.count > 1:
            self.highest(0)
            dist.destroy_process_group(self._group)
            del self._group

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """The mean over ranks of a CPU tensor."""
        if self.count > 1:
            dist.all_reduce(values, group=self._group)
        return values / self.count

    def share(self, text: str) -> str:
        """Rank 0's text."""
        data = os.fsencode(text) if self.is_main else b""
        (size,) = self.highest(len(data))
        return os.fsdecode(bytes(self.highest(*data.ljust(size, b"\0"))))
