"""Statistics over seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

ValuesBySeed = Mapping[int | None, float]


class Estimate(NamedTuple):
    """A mean over seeds."""

    mean: float
    standard_deviation: float | None  # of the sample; None with fewer than two seeds
    seed_count: int  # 0 for the difference between groups that share no seed

    def compute_confidence_interval(self) -> tuple[float, float] | None:
        """Return the 95% Student's t interval of the mean, or None with fewer than two seeds."""
        if self.standard_deviation is None:
            return None
        half_width = float(stdtrit(self.seed_count - 1, 0.975)) * self.standard_deviation / self.seed_count**0.5
        return self.mean - half_width, self.mean + half_width


def estimate_mean(values: Sequence[float]) -> Estimate | None:
    """Return the estimate from one value per seed, or None if there are none."""
    if not values:
        return None
    standard_deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return Estimate(statistics.fmean(values), standard_deviation, len(values))


def estimate_change(values: ValuesBySeed, reference_values: ValuesBySeed) -> Estimate | None:
    """Return the mean paired difference, or the difference of means if no seed is shared, or None for empty input."""
    if differences := [values[seed] - reference_values[seed] for seed in values if seed in reference_values]:
        return estimate_mean(differences)
    if values and reference_values:
        return Estimate(statistics.fmean(values.values()) - statistics.fmean(reference_values.values()), None, 0)
    return None
