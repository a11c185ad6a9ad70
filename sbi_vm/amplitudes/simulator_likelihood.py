"""The likelihood of the simulator's own features, whose exact posterior grades any network."""

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihoods import GaussianLikelihood, whitener
from sbi_vm.simulators import VectorMesonSimulator
from sbi_vm.simulators.vector_meson.observables import cross_section_weights

__all__ = ["simulator_likelihood"]


def simulator_likelihood(simulator: VectorMesonSimulator, x: Tensor) -> GaussianLikelihood:
    """Gaussian in the sums behind x, with the covariance of a first fit."""
    tier, sums = simulator.tier, simulator.sums(x)
    isotropic = cross_section_weights(1.0, tier) / 2
    scale = float(sums[:, 0].sum() / (simulator.mean_matrix[:, 0] @ isotropic).sum()) ** 0.5

    def with_covariance_at(c: Tensor) -> GaussianLikelihood:
        covariances = torch.einsum("ejab,j->eab", simulator.covariance_tensor, scale**2 * c)
        white = torch.block_diag(*map(whitener, covariances))
        design = scale**2 * white @ simulator.mean_matrix.flatten(0, 1)
        return GaussianLikelihood(tier, scale, white @ sums.flatten(), design[None])

    first_fit = with_covariance_at(isotropic).first_fit()
    return with_covariance_at(first_fit.lerp(isotropic, 1e-3))
