"""Reading metrics.jsonl. A damaged line costs only its own row."""

import json
import logging
from pathlib import Path

log = logging.getLogger(__name__)

Row = dict[str, float]
_COUNTERS = {"env_step", "update", "elapsed_time"}


def read_rows(path: Path, containing: str = "", tail: int | None = None) -> list[Row]:
    """The rows that mention some text, from the whole file or its last `tail` bytes.

    A line that is still being written is left.
    """
    if not path.is_file():
        return []
    with path.open("rb") as file:
        start = file.seek(0 if tail is None else max(path.stat().st_size - tail, 0))
        lines = file.read().split(b"\n")[start > 0 : -1]
    wanted = containing.encode()
    rows = [_parse(line) for line in lines if wanted in line and line.strip()]
    if damaged := rows.count(None):
        log.warning(f"{path} has damaged lines, which are left out: {damaged}.")
    return [row for row in rows if row is not None]


def size_at_checkpoint(path: Path, size: int, elapsed_time: float) -> int:
    """Where the rows from before a checkpoint end. That was at `size`, unless the file has been damaged or edited."""
    if not size or not path.is_file():
        return 0
    end = position = 0
    with path.open("rb") as file:
        file.seek(size - 1)
        if file.read(1) == b"\n" and (
            (row := _parse(file.readline())) is None or row["elapsed_time"] > elapsed_time
        ):
            file.seek(max(size - 2**16, 0))
            row = _parse(file.read(size - file.tell()).splitlines()[-1])
            if row is not None and row["elapsed_time"] <= elapsed_time:
                return size
        file.seek(0)
        for line in file:
            position += len(line)
            if (row := _parse(line)) is not None and row["elapsed_time"] <= elapsed_time:
                end = position
    return end


def _parse(line: bytes) -> Row | None:
    # A row that was appended to a cut-off line begins at the last brace.
    for text in (line, line[max(line.rfind(b"{"), 0) :]):
        try:
            row = json.loads(text)
        except (ValueError, RecursionError):
            continue
        if (
            isinstance(row, dict)
            and row.keys() >= _COUNTERS
            and set(map(type, row.values())) <= {int, float, bool}
        ):
            return row
    return None
