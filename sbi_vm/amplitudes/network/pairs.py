"""What the trained models learn: the posterior around one maximum, folded over the reflections.

A reflected mode can lie a thousand widths away, where no network could place it. So each truth
is replaced by one of its images, chosen with the local Gaussian's density. A draw is unfolded by
choosing among its images with the likelihood, which undoes this exactly.
"""

import torch
from torch import Tensor

from sbi_vm.embeddings.local_fit import LocalFit, Measurement
from sbi_vm.priors import AmplitudePrior
from sbi_vm.simulators.vector_meson.amplitudes import Tier, from_components
from sbi_vm.simulators.vector_meson.gauge import reflections
from sbi_vm.simulators.vector_meson.precision import PrecisionSimulator

__all__ = ["REACH", "choose", "images", "training_pairs"]

# A maximum's neighbourhood, in local widths. Truths beyond it belong to another maximum.
REACH = 16.0
_TRUTHS_PER_EXPERIMENT = 128
_EXPERIMENTS_AT_ONCE = 2


def images(tier: Tier, theta: Tensor) -> Tensor:
    """The reflections of theta, along a new first axis."""
    signs = tier.parameters(from_components(reflections(tier))).to(theta)
    return signs.view(len(signs), *[1] * (theta.dim() - 1), -1) * theta


def choose(options: Tensor, log_weights: Tensor) -> Tensor:
    """A random one along the first axis."""
    gumbel = -torch.empty_like(log_weights).exponential_().log()
    index = (log_weights + gumbel).argmax(0)
    return options.take_along_dim(index[None, ..., None], 0)[0]


def training_pairs(simulator: PrecisionSimulator, count: int) -> tuple[Tensor, Tensor]:
    """Whitened truths and their features, from about `count` simulations."""
    tier, shape = simulator.tier, (_EXPERIMENTS_AT_ONCE, _TRUTHS_PER_EXPERIMENT)
    prior, whites, features = AmplitudePrior(tier.name), [], []
    for _ in range(-(-count // (shape[0] * shape[1]))):
        theta = prior.sample(shape)
        measurement = Measurement(tier, *simulator.measure(theta))
        fit = LocalFit.at(measurement, measurement.descend(measurement.spectral_start()))
        options = fit.whiten(measurement, images(tier, theta))
        white = choose(options, -options.square().sum(-1) / 2)
        kept = (white.abs().amax(-1) < REACH) & fit.features.isfinite().all(-1)
        whites.append(white[kept])
        features.append(fit.features[kept])
    return torch.cat(whites), torch.cat(features)
