"""The `canter` command."""

import errno
import gc
import sys
from collections.abc import Sequence
from importlib import import_module

from canter.utils.errors import CanterError, unknown
from canter.utils.signals import Interrupted

CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)

# name: (module in canter.commands, summary)
COMMANDS = {
    "train": ("train", "train a policy, or a sweep of them with -m; the same as train.py"),
    "eval": ("evaluate", "score a run's policy, and optionally record or film its episodes"),
    "data": ("data", "describe a dataset, or convert it to LeRobot v3"),
    "export": ("export", "write a self-contained policy folder and a torch.export program"),
    "actor": ("actor", "act for a learner"),
    "record": ("record", "record an operator's demonstrations as a dataset"),
    "status": ("status", "show the jobs of a sweep"),
    "retry": ("retry", "continue a sweep's unfinished jobs"),
    "report": ("report", "turn runs or sweeps into figures, tables and a web page"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print("usage: canter COMMAND [--help]\n")
            print("\n".join(f"  {name:8}{summary}" for name, (_, summary) in COMMANDS.items()))
        elif command in COMMANDS:
            import_module(f"canter.commands.{COMMANDS[command][0]}").main(rest)
        else:
            raise unknown("command", command, COMMANDS)
    except CanterError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno not in CANNOT_WRITE:
            raise
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.signal if isinstance(stop, Interrupted) else 2))
    finally:
        if (
            arguments is None
        ):  # the process is about to end, and would spend a second looking for garbage first
            gc.freeze()
