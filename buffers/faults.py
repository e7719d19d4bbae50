"""Say which episodes are bad, and whether leaving them out is a remedy."""

from canter.buffers.formats.files import Missing
from canter.utils.errors import CanterError

MAX_FAULTS = 20  # bad episodes listed before a check gives up
Faults = list[tuple[int, CanterError]]


class Differs(CanterError):
    """An episode is unlike the first good one. Either of them may be at fault."""

    def __init__(self, message: str, first: int) -> None:
        super().__init__(message)
        self.first = first


def blame(faults: Faults, checked: int, whole: bool = False) -> CanterError:
    """One message for the bad episodes among those checked. Only a minority is worth excluding.

    `whole` says that the check did not stop at `MAX_FAULTS`.
    """
    absent = all(isinstance(error, Missing) for _, error in faults)
    lines = [f"Episode {number}: {error}" for number, error in faults[: 1 if absent else 3]]
    numbers = ",".join(str(number) for number, _ in faults)
    unlike = [error.first for _, error in faults if isinstance(error, Differs)]
    if absent:
        advice = "To use only the complete episodes, set dataset.allow_missing=true or dataset.episodes."
    elif len(unlike) == checked - 1 > 1:
        advice = (
            f"Episode {unlike[0]} is unlike all {len(unlike)} others that were checked. "
            f"To leave it out, add [{unlike[0]}] to dataset.exclude."
        )
    elif 2 * len(faults) > checked:
        advice = (
            f"{len(faults)} of the {checked} episode(s) checked fail, "
            "so look for the cause in the dataset as a whole or in its settings."
        )
    elif whole or len(faults) < MAX_FAULTS:
        advice = f"To leave the {len(faults)} affected episode(s) out, add [{numbers}] to dataset.exclude."
    else:
        advice = (
            f"The check stopped at {len(faults)} bad episodes among the first {checked}, so expect more. "
            f"To leave these out, add [{numbers}] to dataset.exclude."
        )
    return CanterError("\n".join([*lines, advice]))
