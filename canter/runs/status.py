"""Reading status.json, or its backup if it is damaged."""

from pathlib import Path
from typing import Any

from canter.utils.files import read_json

# The backup is written as an attempt begins. It has the changed settings, without which a resume would go wrong.
STATUS, BACKUP = "status.json", "status.backup.json"
_TYPES = {"state": str, "id": str, "attempts": int, "changes": dict, "signatures": list, "progress": dict}


def read_status(folder: Path) -> dict[str, Any]:
    """Empty if the run has never had a status. If it has been lost, `damaged` is true."""
    if (status := parse_status(folder / STATUS)) is not None:
        return status
    if not (folder / STATUS).exists() and not (folder / BACKUP).exists():
        return {}
    lost = {"state": "interrupted", "error": f"{STATUS} is damaged", "damaged": True}
    return (parse_status(folder / BACKUP) or {}) | lost


def parse_status(path: Path) -> dict[str, Any] | None:
    """None unless canter wrote the file and it is whole."""
    try:
        status = read_json(path)
    except (FileNotFoundError, IsADirectoryError, ValueError, RecursionError):
        return None
    if not isinstance(status, dict) or not {"format_version", "state"} <= status.keys():
        return None
    return status if all(isinstance(status[key], _TYPES[key]) for key in status.keys() & _TYPES) else None
