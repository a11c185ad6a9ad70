"""Each run's luminosity and polarizations, as parameters of the model."""

from typing import NamedTuple

import torch
from torch import Tensor

from sbi_vm.amplitudes.events.rows import BinRows
from sbi_vm.simulators.vector_meson.response import reversal_classes

__all__ = ["ScaleTerm", "run_rates", "scale_terms"]

_UNKNOWN_LUMINOSITY = 10.0  # the width of its logarithm


def run_rates(rows: BinRows, counts: Tensor, expected: Tensor) -> tuple[float, Tensor]:
    """The common factor that takes the `expected` events to the counts, and each run's own."""
    if not rows.absolute:
        return 1.0, counts / expected
    common = float(counts.sum() / expected.sum())
    errors = [sum(e.size for e in run.errors if e.scales == "luminosity") for run in rows.runs]
    squares = torch.tensor(errors, dtype=torch.float64) ** 2
    return common, (1 + squares * counts.clamp(min=0)) / (1 + squares * common * expected)


class ScaleTerm(NamedTuple):
    """A standard normal parameter that multiplies some of one run's bilinears.

    Attributes:
        name: empty for an unknown luminosity, which each bin has for itself.
        factor: the relative change of each bilinear, at 1σ.
        start: its value at the reference.
    """

    name: str
    run: int
    size: float
    factor: Tensor
    start: float
    is_luminosity: bool


def scale_terms(rows: BinRows, rates: Tensor) -> list[ScaleTerm]:
    terms, classes = [], reversal_classes(rows.tier)
    touched = {"luminosity": torch.ones(()), "beam": classes % 2, "target": classes // 2}
    for index, run in enumerate(rows.runs):
        if not rows.absolute:
            size = _UNKNOWN_LUMINOSITY
            terms.append(ScaleTerm("", index, size, size * torch.ones(()), 0.0, True))
        for error in run.errors:
            luminosity = error.scales == "luminosity"
            start = float(rates[index].log()) / error.size if luminosity else 0.0
            factor = error.size * touched[error.scales]
            terms.append(ScaleTerm(error.name, index, error.size, factor, start, luminosity))
    return terms
