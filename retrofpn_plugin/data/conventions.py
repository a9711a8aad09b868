"""The versioned conventions by which a data set, and every run that is trained on it, reads a scan."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .features import compute_strength_range, is_in_unit_range, normalise_strength, rescale_strength

CONVENTIONS_VERSION = 2
MAX_STRENGTH_RATIO = 16  # between the 99th percentiles of a scan and its data set; 12 against 16 bits


@dataclass(frozen=True)
class InputConventions:
    """Data sets and runs store these fields by name. The defaults describe those that store none.

    Attributes:
        version: In version 1, intensity is scaled per scan, stray points are model inputs, and pooling grids start
            at a scene's minimum. In version 2, intensity is scaled by `strength_range`, stray points are excluded,
            and pooling grids start at the origin of the scan's coordinate system.
        strength_range: In version 2, the intensities that map to 0 and 1.
        has_noise_class: Whether LAS class 7 or 18 is one of the classes. Its points, and stray points, are then
            model inputs.
    """

    version: int = 1
    strength_range: tuple[float, float] = (0.0, 1.0)
    has_noise_class: bool = False

    @property
    def excludes_strays(self) -> bool:
        """Whether the points that `strays.find_stray_points` finds are removed from the model's input."""
        return self.version >= 2 and not self.has_noise_class

    @property
    def has_fixed_grid(self) -> bool:
        """Whether pooling grids are independent of a scene's extent."""
        return self.version >= 2

    def scale_strength(self, values: np.ndarray) -> np.ndarray:
        """Map one scan's intensity, of any shape, to [0, 1]."""
        if self.version == 1:
            return normalise_strength(values)
        return values if self._is_scaled(values) else rescale_strength(values, *self.strength_range)

    def describe_strength_mismatch(self, values: np.ndarray) -> str | None:
        """Return a warning if one scan's intensity appears to have another scale than `strength_range`, or None."""
        if self.version == 1 or self._is_scaled(values):
            return None
        low, high = self.strength_range
        scan_high = compute_strength_range(values)[1]
        if scan_high == high or 1 / MAX_STRENGTH_RATIO < (scan_high - low) / (high - low or 1) < MAX_STRENGTH_RATIO:
            return None
        return f"its intensity has the 99th percentile {scan_high:g}, and the data set's has {high:g}."

    def _is_scaled(self, values: np.ndarray) -> bool:
        """Fractions in [0, 1] are already scaled, unless `strength_range` is so narrow that they can be raw values."""
        return self.strength_range[1] >= MAX_STRENGTH_RATIO and _has_unit_fractions(values)


def create_conventions(strengths: Iterable[np.ndarray], has_noise_class: bool = False) -> InputConventions:
    """Return the current conventions for a new data set.

    Args:
        strengths: The [N, 1] intensity of each scan that has one, which together determine `strength_range`.
        has_noise_class: See `InputConventions`.
    """
    unscaled = [values for values in strengths if not _has_unit_fractions(values)]
    strength_range = compute_strength_range(np.concatenate(unscaled)) if unscaled else (0.0, 1.0)
    return InputConventions(CONVENTIONS_VERSION, strength_range, has_noise_class)


def _has_unit_fractions(values: np.ndarray) -> bool:
    """Integers that are all 0 or 1 are a scanner's counts for a dark surface, not scaled values."""
    return is_in_unit_range(values) and bool((values % 1).any())
