"""95% intervals over seeds."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

RESAMPLES = 10_000


def mean_interval(values: Sequence[float] | Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Over the first axis, where NaN is absent: the mean, Student's interval, and the count of seeds.

    With a handful of seeds, a bootstrap of the mean would be far too narrow. One seed has no interval.
    """
    count = np.isfinite(values).sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(values, 0) / count
        variance = np.nansum((values - mean) ** 2, 0) / (count - 1)
        half = stdtrit(count - 1, 0.975) * np.sqrt(variance / count)
    return {"mean": mean, "low": mean - half, "high": mean + half, "seeds": count}


def iqm(scores: np.ndarray) -> np.ndarray:
    """The mean of the middle half, over the last axis."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)


def iqm_interval(tasks: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The interquartile mean of all runs, with an interval from resampling each task's runs separately.

    Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical Precipice", 2021.
    """
    point = float(iqm(np.concatenate(tasks)))
    if min(map(len, tasks)) < 2:
        return point, np.nan, np.nan
    rng = np.random.default_rng(0)
    resampled = np.concatenate([rng.choice(np.sort(runs), (RESAMPLES, len(runs))) for runs in tasks], 1)
    low, high = np.quantile(iqm(resampled), [0.025, 0.975])
    return point, float(low), float(high)
