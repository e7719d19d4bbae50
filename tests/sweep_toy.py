"""An environment that a test steers from outside, through files in the working directory."""

import os
import time
from pathlib import Path

from toys import Reach

from canter.utils import signals

COST = 1.0


class Steered(Reach):
    """At the step written in `hold-<role>` it writes `held-<role>` and waits for a signal.
    While `break-<role>` exists, it raises at that file's step, where 0 is as it is made.
    """

    def __init__(self, role="none"):
        super().__init__()
        self.role = role
        self.obey()

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.obey()
        return observation, COST * reward, *rest

    def is_told(self, what):
        file = Path(f"{what}-{self.role}")
        return file.exists() and file.read_text() == str(self.steps)

    def obey(self):
        if self.is_told("break"):
            raise RuntimeError("the toy broke")
        if self.is_told("hold"):
            Path(f"hold-{self.role}").unlink()
            Path(f"held-{self.role}").write_text(str(os.getpid()))
            while not signals.received():
                time.sleep(0.05)
