"""What a bin's fit says of the cross section away from the quoted point, and of other events."""

import pandas as pd
import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.joint import Marginal
from sbi_vm.amplitudes.quantities import of_bilinears, summarize

__all__ = ["bin_average", "nuisance_findings"]


def bin_average(marginal: Marginal, c: Tensor) -> pd.DataFrame | None:
    """A summary of the means over the bin, given draws of the bilinears (columns) at the point."""
    if marginal.average is None:
        return None
    likelihood, sums = marginal.likelihood, marginal.sums
    size, y = likelihood.norm @ c, likelihood.deviation(c)
    at_unit_size = marginal.average.sample(y) - torch.outer(marginal.average.offset, size.log())
    mean = (likelihood.scale**2 * size * at_unit_size).T
    names, values = of_bilinears(mean, sums.kinematics["epsilon"], sums.absolute)
    return summarize(pd.DataFrame(values.numpy(), columns=names))


def nuisance_findings(marginal: Marginal, c: Tensor) -> dict[str, float]:
    """Logarithmic slopes of the cross section, and the shares of feed-in and of an S wave."""
    sums, model = marginal.sums, marginal.sums.model
    changes, count = marginal.at(marginal.likelihood.deviation(c[:, None]))[:, 0], len(model.names)
    angular = changes[model.varying].view(-1, len(c))[:count] @ sums.norm
    slopes = ((model.exponents + changes[model.of_envelope])[:count] + angular) / model.spread[:, 0]
    found = {f"slope_{name}": x for name, x in zip(model.names, slopes.tolist(), strict=True)}
    if sums.feeds:
        found["feed_in"] = sum(feed.share for feed in sums.feeds.values())
    if sums.s_wave is not None:
        rows, own = (
            [run.view.rows.stop - 1 for run in sums.runs],
            slice(model.varying.stop, model.of_envelope.start),
        )
        total = float(sum(run.view.observed[-1] for run in sums.runs))
        by_s_wave = sums.problem.jacobian[rows, own].sum(0)
        variance = by_s_wave @ sums.problem.covariance[own, own] @ by_s_wave
        found["s_wave_fraction"] = float(sums.s_wave[rows].sum() + by_s_wave @ changes[own]) / total
        found["s_wave_fraction_sd"] = float(variance) ** 0.5 / total
    return found
