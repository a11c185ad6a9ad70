"""What events of negative weight, such as sidebands, add to the covariance of the sums."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.folding import Observables, Sample
from sbi_vm.simulators.vector_meson.intensity import row_chunks
from sbi_vm.simulators.vector_meson.observables import isotropic_bilinears
from sbi_vm.simulators.vector_meson.response import whitener
from sbi_vm.simulators.vector_meson.runs import select

__all__ = ["background_covariances"]


def background_covariances(
    observables: Observables, samples: Sequence[Sample], unit: float
) -> Tensor:
    """For each run: Σ (w² + `unit` |w|) f fᵀ, from those events and from what they subtract.

    Taken from a few events alone, it follows their fluctuations, and biases the yield upwards. So
    it is shrunk towards an isotropic background, as far as Ledoit and Wolf's rule finds noise.
    """
    weights = [sample.run.data["weight"] for sample in samples]
    variances = [(weight.square() - unit * weight) * (weight < 0) for weight in weights]
    if not any(variance.any() for variance in variances):
        return torch.zeros(len(samples), 1, 1, dtype=torch.float64)
    flat, smooth = isotropic_bilinears(observables.model.tier), []
    for sample, variance in zip(samples, variances, strict=True):
        smooth.append(
            sample.fold(observables, flat).poisson * variance.sum() / (sample.yields @ flat)
        )
    target, size = torch.stack(smooth), len(flat)
    white = whitener(target.sum(0)[:size, :size])
    own, noise = torch.zeros_like(target), 0.0
    for total, sample, variance in zip(own, samples, variances, strict=True):
        rows = variance.nonzero()[:, 0]
        for part in row_chunks(len(rows)):
            f, weight = (
                observables.of_data(sample.run, select(sample.run.data, rows[part])),
                variance[rows[part]],
            )
            total += (f * weight) @ f.T
            noise += float((weight * (white.float() @ f[:size]).square().sum(0)).square().sum())
    distance = float((white @ (own - target).sum(0)[:size, :size] @ white.T).square().sum())
    return own.lerp(target, min(1.0, noise / distance))
