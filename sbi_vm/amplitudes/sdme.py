"""Amplitudes from a table of published SDMEs."""

from functools import partial
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from sbi_vm.amplitudes.bins import describe, fit_each, require_one
from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.events.sdme_table import SDMEBin, read_sdmes
from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.amplitudes.posterior.exact import scale_free_prior
from sbi_vm.amplitudes.posterior.routes import auto_posterior
from sbi_vm.amplitudes.quantities import Conventions
from sbi_vm.amplitudes.result import Result
from sbi_vm.amplitudes.settings import PriorName
from sbi_vm.errors import InputError, suggestion
from sbi_vm.io.tables import Source
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column
from sbi_vm.simulators.vector_meson.observables import (
    SDME_NAMES,
    cross_section_weights,
    isotropic_bilinears,
    sdme_weights,
)

__all__ = ["fit_sdme", "sdme_likelihood"]

_TIER = TIERS["unpolarized"]


def sdme_likelihood(
    names: list[str], values: np.ndarray, covariance: np.ndarray, epsilon: float
) -> Likelihood:
    """The likelihood of any subset of the 23 SDMEs."""
    white = torch.from_numpy(np.linalg.inv(np.linalg.cholesky(covariance)))
    design = white @ sdme_weights(epsilon)[[SDME_NAMES.index(name) for name in names]]
    observed, norm = white @ torch.from_numpy(values), cross_section_weights(epsilon)

    def about(c: Tensor) -> Likelihood:
        c = c / (norm @ c)
        of_shape = design - torch.outer(design @ c, norm)
        return Likelihood(_TIER, 1.0, observed - design @ c, of_shape, c, norm).pinned()

    # The likelihood is the same about any point, but the network reads it to first order.
    return about(
        bilinears_by_column(about(isotropic_bilinears(_TIER)).search(8, 20)[0], _TIER)[:, 0]
    )


def fit_sdme(
    table: Source,
    *,
    covariance: Source | None = None,
    epsilon: float | None = None,
    prior: PriorName = "physical",
    sign_convention: Literal["paper", "opposite"] = "paper",
    cross_checks: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """The posterior of the non-flip amplitudes, scaled to σ_T + εσ_L = 1, in each bin of a table.

    Args:
        table: columns `epsilon`, `sdme`, `value`, `stat` and optionally `syst` and kinematics.
            Each distinct set of kinematics is a bin. Or a HEPData table, as CSV or YAML.
        covariance: the statistical covariance, in place of `stat`: columns `bin` (from 0), `sdme`,
            and one for each SDME.
        epsilon: for a table that does not give it.
        cross_checks: also make the tests, and R with flip amplitudes.
    """
    for value, choices in ((prior, get_args(PriorName)), (sign_convention, ("paper", "opposite"))):
        if value not in choices:
            raise InputError(f"Unknown option '{value}'. {suggestion(value, choices)}")
    found = read_sdmes(table, covariance, epsilon)
    conventions = Conventions(_TIER, False, opposite_sign=sign_convention == "opposite")

    fit_bin = partial(_fit_bin, prior=prior, conventions=conventions, cross_checks=cross_checks)
    labels = {number: describe(point) for number, point in enumerate(found.points)}
    fitted, skipped = fit_each(
        labels, found.load, fit_bin, (seed,), "Fitting" if progress else None
    )
    settings = {
        "table": found.label,
        "covariance": found.covariance_label,
        "prior": prior,
        "sign_convention": sign_convention,
    }
    notes = ["Amplitudes are scaled to σ_T + εσ_L = 1.", *found.notes]
    return Result(require_one(fitted, skipped), skipped, settings, seed, notes)


def _fit_bin(
    bin_: SDMEBin, prior: PriorName, conventions: Conventions, cross_checks: bool
) -> FittedBin:
    names, values = list(bin_.measured.index), bin_.measured["value"].to_numpy(copy=True)
    likelihood = sdme_likelihood(names, values, bin_.covariance, bin_.kinematics["epsilon"])
    posterior = auto_posterior(likelihood, scale_free_prior(likelihood, prior))
    fitted = FittedBin(bin_.number, bin_.kinematics, posterior, conventions, bin_.measured)
    return fitted.cross_checked(prior) if cross_checks else fitted
