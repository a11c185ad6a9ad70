"""Whether the MC has events wherever the data have."""

import math
from typing import NamedTuple

import numpy as np

from sbi_vm.amplitudes.column_names import ANGLES, KINEMATICS
from sbi_vm.seeding import spread_rows
from sbi_vm.simulators.vector_meson.kinematics import Meson, hadronic_mass, t_min
from sbi_vm.simulators.vector_meson.runs import Columns

__all__ = ["Gap", "find_gap"]

_MOST_ROWS = 50_000
_NEIGHBOURS = 64
# How much denser the data may be in a gap than beside it, and the chance of a false alarm even so.
_STEEPEST, _FALSE_ALARM = 3, 1e-5
_HARMLESS_SHARE = 0.01
# Resolution takes data this far, as a share of its range, beyond an MC that has none.
_SMEARING = 0.02


class Gap(NamedTuple):
    """A range without MC, and the share of the data in it."""

    name: str
    low: float
    high: float
    share: float

    def __str__(self) -> str:
        low, high = (f"{self.low:.4g} < ", f" < {self.high:.4g}")
        if math.isinf(self.high):
            return f"{self.name} > {self.low:.4g}"
        return low * math.isfinite(self.low) + self.name + high


def find_gap(data: Columns, mc: Columns, meson: Meson) -> Gap | None:
    """The largest, in any one angle or kinematic variable."""
    data_values, mc_values = (_variables(columns, meson) for columns in (data, mc))
    weight, has_weight = data_values.pop("weight"), mc_values["weight"] != 0
    gaps = (
        _gap(name, values, weight, mc_values[name][has_weight])
        for name, values in data_values.items()
        if name in mc_values
    )
    return max(filter(None, gaps), key=lambda gap: gap.share, default=None)


def _variables(columns: Columns, meson: Meson) -> dict[str, np.ndarray]:
    rows = spread_rows(len(columns["weight"]), _MOST_ROWS)
    names = ("weight", *ANGLES, "phi_spin", *KINEMATICS, "epsilon")
    found = {name: columns[name][rows] for name in names if name in columns}
    if "Q2" in found and "xB" in found:
        found["W"] = hadronic_mass(found["Q2"], found["xB"])
        if "t" in found:
            found["t_prime"] = (t_min(found["Q2"], found["xB"], meson) - found["t"]).nan_to_num()
    return {name: values.numpy() for name, values in found.items()}


def _gap(name: str, data: np.ndarray, weight: np.ndarray, mc: np.ndarray) -> Gap | None:
    # Distinct values, so that rounding in either file makes no gaps.
    points = np.unique(mc)
    if len(points) <= 2 * _NEIGHBOURS or not weight.sum() > 0:
        return None  # an MC at fixed kinematics stands for its whole bin
    margin = 0 if name in (*ANGLES, "phi_spin") else _SMEARING * (points[-1] - points[0])
    lows = np.concatenate([[-np.inf], points[:-1], points[-1:] + margin])
    highs = np.concatenate([points[:1] - margin, points[1:], [np.inf]])
    values = np.unique(data)
    counts = np.searchsorted(values, highs, "left") - np.searchsorted(values, lows, "right")
    # Between two of the MC's events lies a geometric number of the data's, with a local mean.
    total, places = np.concatenate([[0], counts.cumsum()]), np.arange(len(counts))
    start = (places - _NEIGHBOURS // 2).clip(0, len(counts) - _NEIGHBOURS - 1)
    mean = _STEEPEST * (total[start + _NEIGHBOURS + 1] - total[start] - counts + 1) / _NEIGHBOURS
    unlikely = counts * np.log1p(1 / mean) > math.log(len(counts) / _FALSE_ALARM)
    low, high = lows[unlikely], highs[unlikely]
    shares = [
        abs(weight[(a < data) & (data < b)].sum() / weight.sum())
        for a, b in zip(low, high, strict=True)
    ]
    if sum(shares) < _HARMLESS_SHARE:
        return None
    worst = int(np.argmax(shares))
    return Gap(name, float(low[worst]), float(high[worst]), float(shares[worst]))
