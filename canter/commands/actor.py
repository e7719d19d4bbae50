"""`canter actor`: act for a learner."""

import argparse
import logging
import os
import re
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

from canter.remote.access import TOKEN_FILE, Access
from canter.utils import signals
from canter.utils.errors import CanterError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("canter actor", description="Act for a learner, with its config.")
    add = parser.add_argument
    add("learner", metavar="RUN|HOST:PORT", help="the learner's run folder, or its address")
    add("settings", nargs="*", help="this machine's own env.KEY=, agent.KEY=, operator= and plugins=")
    add(
        "--token",
        type=Path,
        metavar="FILE",
        help=f"with HOST:PORT, a copy of the {TOKEN_FILE} that the learner names (default: ./{TOKEN_FILE})",
    )
    add("--hz", type=float, help="decisions per second (default: learner.actor_hz)")
    add("--device", default="cpu", help="cpu (the default) or cuda")
    add("--threads", type=int, default=1, help="torch's CPU threads (default: %(default)s)")
    add(
        "--spool", type=Path, metavar="DIR", help="holds unsent steps (default: spool/ beside the token file)"
    )
    add(
        "--spool-mb",
        type=float,
        default=1024,
        help="begin no episode while it holds this much (default: %(default)s)",
    )
    add(
        "--wait",
        type=float,
        default=60,
        help="seconds to wait for the learner at the start (default: %(default)s)",
    )
    add(
        "--parent", type=int, help=argparse.SUPPRESS
    )  # a local actor ends with its learner, even a killed one
    given = parser.parse_intermixed_args(arguments)
    if not (
        given.spool_mb > 0
        and given.wait >= 0
        and given.threads > 0
        and (given.hz is None or 0.01 <= given.hz <= 10_000)
    ):
        raise CanterError(
            "--spool-mb and --threads must be above 0, --wait at least 0, and --hz 0.01 to 10000."
        )

    logger = logging.getLogger("canter")
    logger.setLevel(logging.WARNING if given.parent else logging.INFO)
    console = logging.StreamHandler(sys.stdout)
    console.setFormatter(logging.Formatter("%(asctime)s actor: %(message)s", "%X"))
    with ExitStack() as cleanup:
        logger.addHandler(console)
        cleanup.callback(logger.removeHandler, console)
        _act(given, *_find(given, logger), logger)


def _find(given: argparse.Namespace, log: logging.Logger) -> tuple[Path, str | None]:
    """The token file, and the address if it is not the one in that file."""
    folder = Path(given.learner).expanduser()
    if re.fullmatch(r"[^/]*:\d+", given.learner) and not folder.is_dir():
        token_file, address = given.token or Path(TOKEN_FILE), given.learner
        if not token_file.exists():
            raise CanterError(
                f"{token_file} is missing. Copy the {TOKEN_FILE} that the learner names as it starts, and set --token."
            )
    else:
        token_file, address, deadline = (
            given.token or folder / TOKEN_FILE,
            None,
            time.monotonic() + given.wait,
        )
        if not token_file.exists():
            log.info(f"Waiting for a learner to start in {folder}.")
        while not token_file.exists():
            if time.monotonic() > deadline:
                raise CanterError(
                    f"There is no {token_file}. Train with learner.listen and that run_dir; see --wait."
                )
            time.sleep(0.2)
    Access.read(token_file)  # before the slow imports
    return token_file, address


def _act(given: argparse.Namespace, token_file: Path, address: str | None, log: logging.Logger) -> None:
    import torch

    from canter.remote.actor import Actor, Options
    from canter.remote.link import Link
    from canter.remote.settings import own_settings

    def stop() -> bool:
        return bool(signals.received() or (given.parent and os.getppid() != given.parent))

    torch.set_num_threads(given.threads)
    spool = given.spool or token_file.parent / "spool"
    options = Options(spool, given.spool_mb, given.wait, given.hz, given.device, own_settings(given.settings))
    with signals.deferred(), closing(Link(token_file, address)) as link:
        with ExitStack() as cleanup:
            actor = Actor(link, options, stop, cleanup)
            actor.run()
        log.info(("The run is over. " if actor.courier.status.finished else "") + actor.summary())
        if signals.received():
            raise signals.Interrupted(signals.received())
