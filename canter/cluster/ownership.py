"""Telling the user's own sweeps from those of others, whose code and shell lines run only with `--trust`."""

import getpass
import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from canter.cluster.sweep import Job, Launch
from canter.utils.errors import CanterError
from canter.utils.private import is_signed, sign

CLOCK_SECONDS = 120  # by which the clocks of a node and of a file server may differ


def claim(launch: Launch, jobs: Sequence[Job]) -> str:
    """Sign what decides what these jobs run. Their plans get their own signatures, and the sweep's is returned."""
    try:
        for job in jobs:
            job.plan["signature"] = sign(_own(job))
        return sign(_common(launch))
    except OSError as error:
        print(f"The sweep cannot be signed as yours ({error}), so a retry will need --trust.")
        return ""


def check(launch: Launch, jobs: Sequence[Job]) -> None:
    sweep = launch.sweep
    signed = [(_common(launch), sweep.record), *((_own(job), job.plan) for job in jobs)]
    if "signature" in sweep.record:
        is_own = all(is_signed(data, [record.get("signature", "")]) for data, record in signed)
    else:
        is_own = launch.user == getpass.getuser() and all(map(_was_written_here, jobs))
    if not is_own:
        raise CanterError(
            f"{sweep.dir} is someone else's sweep, or was edited or made on another machine. A retry runs the "
            f"code in its .code folder and the commands in {launch.path}. "
            f"If you trust them: {sweep.command('retry')} --trust"
        )
    # Python would run these in place of their sources, and jobs add to them, so they cannot be signed.
    for folder, _, _ in os.walk(sweep.code):
        shutil.rmtree(Path(folder, "__pycache__"), ignore_errors=True)


def _was_written_here(job: Job) -> bool:
    """For format 1, which has no signatures. No archive can set the time at which a file last changed."""
    status, updated = job.dir / "status.json", job.status.get("updated")
    return (
        job.plan["config"]["run_dir"] == str(job.dir)
        and isinstance(updated, float)
        and status.stat().st_uid == os.getuid()
        and abs(status.stat().st_ctime - updated) < CLOCK_SECONDS
    )


def _common(launch: Launch) -> list[Any]:
    sweep, code = launch.sweep, {}
    for folder, folders, files in os.walk(sweep.code):
        for path in (Path(folder, name) for name in folders + files):
            is_module = path.suffix in (".py", ".so", ".pyc") and path.parent.name != "__pycache__"
            if is_module and path.is_file():
                code[str(path.relative_to(sweep.code))] = hashlib.sha256(path.read_bytes()).hexdigest()
            elif path.is_symlink() and (path.name == "__pycache__" or any(path.glob("__init__.*"))):
                code[str(path.relative_to(sweep.code))] = str(path.readlink())
    return ["sweep", sorted(code.items()), launch.settings, sweep.record["cwd"], sweep.record["python"]]


def _own(job: Job) -> list[Any]:
    return ["job", *(job.plan.get(key) for key in ("config", "copies", "environment", "credentials"))]
