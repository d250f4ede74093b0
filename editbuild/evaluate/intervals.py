"""95% intervals over tasks."""

import math

import numpy as np
from scipy import stats


def ratio_interval(top: np.ndarray, bottom: np.ndarray) -> tuple[float | None, list[float] | None]:
    """`sum(top) / sum(bottom)` from per-task sums, with the ratio estimator's t interval."""
    top, bottom = top[bottom > 0], bottom[bottom > 0]
    if not (count := len(top)):
        return None, None
    ratio = float(top.sum() / bottom.sum())
    if count < 2:
        return ratio, None
    error = math.sqrt(count / (count - 1) * np.square(top - ratio * bottom).sum()) / bottom.sum()
    margin = float(stats.t.ppf(0.975, count - 1) * error)
    return ratio, [ratio - margin, ratio + margin]


def rate_interval(hits: int, total: int) -> list[float]:
    return [float(end) for end in stats.binomtest(hits, total).proportion_ci(method="wilson")]
