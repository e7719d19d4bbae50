"""Statistics that merge exactly, so that no dataset has to fit in memory."""

from dataclasses import dataclass

import numpy as np

Summary = dict[str, list[float]]


@dataclass(frozen=True)
class Moments:
    weight: float
    mean: np.ndarray
    variance: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Moments":
        """Of [rows, ...] vectors, flattened; or of uint8 frames, per channel and scaled to 0..1."""
        if rows.dtype == np.uint8:
            stride = 1 + rows.size // 2**22  # a sample of the frames is plenty
            values = rows[::stride].reshape(-1, rows.shape[-1]).T.copy() / 255
        else:
            values = rows.reshape(len(rows), -1).T.astype(np.float64, order="C")
        return cls(len(rows), values.mean(1), values.var(1), values.min(1), values.max(1))

    @classmethod
    def from_summary(cls, summary: Summary, weight: float) -> "Moments":
        mean, std, low, high = (np.array(summary[name]) for name in ("mean", "std", "min", "max"))
        return cls(weight, mean, std**2, low, high)

    def __add__(self, other: "Moments") -> "Moments":
        share = other.weight / (self.weight + other.weight)
        gap = other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Moments(self.weight + other.weight, self.mean + share * gap, variance, low, high)

    def summary(self) -> Summary:
        values = {"mean": self.mean, "std": np.sqrt(self.variance), "min": self.low, "max": self.high}
        return {name: value.tolist() for name, value in values.items()}


def accumulate(totals: dict[str, Moments], key: str, moments: Moments) -> None:
    totals[key] = totals[key] + moments if key in totals else moments
