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

    def __init__(self, role="none", token=None):
        super().__init__()
        self.role, self.token = role, token
        if token:
            Path(f"token-{role}").write_text(f"{token} {os.environ.get('SERVICE_KEY')}")
            print("Logging in with", token)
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
            raise RuntimeError(f"the toy broke{f' at /?key={self.token}' * bool(self.token)}")
        if self.is_told("hold"):
            Path(f"hold-{self.role}").unlink()
            Path(f"held-{self.role}").write_text(str(os.getpid()))
            while not signals.received():
                time.sleep(0.05)
