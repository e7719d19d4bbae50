"""The user's private folder, which holds what must never travel with a run: signing keys and credentials."""

import hmac
import json
import os
import secrets
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from canter.utils.files import write_atomic

KEY_BYTES = 32


def private_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "canter").expanduser().absolute()


def write_private(path: Path, data: bytes) -> None:
    """Write a file below the private folder that only the user can read."""
    private_folder().mkdir(0o700, parents=True, exist_ok=True)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    write_atomic(path, data, mode=0o600)


def sign(data: Any) -> str:
    """A signature of JSON data that only this user can make. Raises OSError if no key can be stored."""
    if not _keys():
        # Jobs that start together may each make one. All of them count, so they need no lock.
        write_private(
            private_folder() / "keys" / f"{secrets.token_hex(4)}.key", secrets.token_hex(KEY_BYTES).encode()
        )
    return _signature(_keys()[0], data)


def is_signed(data: Any, signatures: Collection[str]) -> bool:
    """Whether this user made one of `signatures` for exactly this data."""
    return any(_signature(key, data) in signatures for key in _keys())


def _keys() -> list[bytes]:
    keys = []
    with suppress(OSError):
        keys = [path.read_bytes().strip() for path in sorted(private_folder().glob("keys/*.key"))]
    return [key for key in keys if len(key) >= KEY_BYTES]  # anyone could sign with an emptied file


def _signature(key: bytes, data: Any) -> str:
    return hmac.new(key, json.dumps(data, default=str).encode(), "sha256").hexdigest()
