"""The likelihood of the simulator's own features, whose exact posterior grades any network."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.amplitudes.posterior.exact import exact_posterior
from sbi_vm.priors import AmplitudePrior
from sbi_vm.simulators import VectorMesonSimulator
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column
from sbi_vm.simulators.vector_meson.observables import isotropic_bilinears
from sbi_vm.simulators.vector_meson.response import whitener

__all__ = ["ExactSimulatorPosterior", "simulator_likelihood"]


def simulator_likelihood(simulator: VectorMesonSimulator, x: Tensor) -> Likelihood:
    """Gaussian in the sums behind x, with the covariance of a first fit."""
    tier, sums = simulator.tier, simulator.sums(x)
    isotropic = isotropic_bilinears(tier)
    scale = float(sums[:, 0].sum() / (simulator.mean_matrix[:, 0] @ isotropic).sum()) ** 0.5

    def about(c: Tensor) -> Likelihood:
        floored = scale**2 * c.lerp(isotropic, 1e-3)
        white = torch.block_diag(
            *map(whitener, torch.einsum("ejab,j->eab", simulator.covariance_tensor, floored))
        )
        design, yields = (
            scale**2 * white @ simulator.mean_matrix.flatten(0, 1),
            simulator.mean_matrix[:, 0].sum(0),
        )
        return Likelihood.of_linear(tier, scale, white @ sums.flatten(), design, yields, c)

    return about(bilinears_by_column(about(isotropic).search(8, 30)[0], tier)[:, 0])


@dataclass(frozen=True)
class ExactSimulatorPosterior:
    """The exact posterior given the simulator's x, for `calibrate` and `compare`."""

    simulator: VectorMesonSimulator
    prior: AmplitudePrior

    def sample_batched(self, sample_shape: tuple[int], x: Tensor, **kwargs: Any) -> Tensor:
        """Draws of shape (draws, observations, parameters)."""
        (count,) = sample_shape
        particles = 512 * math.ceil(count / 1024)
        found = []
        for one in x:
            likelihood = simulator_likelihood(self.simulator, one)
            theta = exact_posterior(likelihood, self.prior, num_particles=particles).theta
            # Evenly spaced draws come from different particles, as far as there are enough.
            spaced = torch.arange(count) * (len(theta) // count)
            found.append(theta[spaced[torch.randperm(count)]].float())
        return torch.stack(found, 1)
