"""The ways from a likelihood to draws."""

import math
from dataclasses import replace

import torch

from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.amplitudes.network.model import AmplitudeModel
from sbi_vm.amplitudes.posterior.exact import (
    NUM_DRAWS,
    BinPosterior,
    exact_posterior,
    scale_free_prior,
    term_weights,
    with_terms,
)
from sbi_vm.amplitudes.posterior.target import AmplitudeTarget
from sbi_vm.priors import AmplitudePrior
from sbi_vm.samplers import ImportanceCheck, correct

__all__ = ["auto_posterior", "network_posterior", "posterior_by"]

_CHECKED_DRAWS = 400
_MIN_EFFICIENCY = 0.02
# Light maxima get more than their share, so that the correction can weigh them.
_FLATTENING = 0.5
# Neighbouring maxima get draws of their own: too wide a start is mended sooner than too narrow.
_SEPARATION = 2.5
_UNFAMILIAR = "The bin lies outside the network's training simulations."


def posterior_by(
    method: str, likelihood: Likelihood, prior: AmplitudePrior, model: AmplitudeModel | None = None
) -> BinPosterior:
    if method == "exact":
        return exact_posterior(likelihood, prior)
    return (network_posterior if method == "ddpm" else auto_posterior)(likelihood, prior, model)


def auto_posterior(
    likelihood: Likelihood, prior: AmplitudePrior | None = None, model: AmplitudeModel | None = None
) -> BinPosterior:
    """The exact posterior: the network's draws, corrected, or else the exact sampler's."""
    prior = prior or scale_free_prior(likelihood)
    if prior.kind in ("isotropic", "box"):
        remark = "The network knows no prior that is like this one."
        return replace(exact_posterior(likelihood, prior), remark=remark)
    model = model or AmplitudeModel.shipped(likelihood.tier.name)
    proposal = model.propose(likelihood, _SEPARATION)
    theta = proposal.sample(NUM_DRAWS // 4, _FLATTENING) if proposal.familiar else None
    if theta is None or not theta.isfinite().all():
        return replace(exact_posterior(likelihood, prior), remark=_UNFAMILIAR)
    target = AmplitudeTarget(likelihood, prior)
    z = target.place(theta)
    # While the further terms are small, they are cheaper to add at the end than in every step.
    _, later = term_weights(likelihood, z)
    corrected = correct(AmplitudeTarget(likelihood.gaussian, prior) if later else target, z)
    if corrected.draws is None:
        remark = "Moves from the network's draws did not settle."
        return replace(
            exact_posterior(likelihood, prior), importance=corrected.check, remark=remark
        )
    draws = with_terms(target, corrected.draws) if later else corrected.draws
    by_weights = corrected.way == "weights"
    posterior = BinPosterior.of(
        target, draws, "network + weights" if by_weights else "network + moves"
    )
    return replace(posterior, importance=corrected.check)


def network_posterior(
    likelihood: Likelihood, prior: AmplitudePrior | None = None, model: AmplitudeModel | None = None
) -> BinPosterior:
    """The network's own draws, with a check of its exact density against the likelihood."""
    prior = prior or scale_free_prior(likelihood)
    proposal = (model or AmplitudeModel.shipped(likelihood.tier.name)).propose(likelihood)
    theta = proposal.sample(NUM_DRAWS)
    check = ImportanceCheck.of(proposal.log_weights(_CHECKED_DRAWS, prior))
    return BinPosterior(
        likelihood,
        theta,
        torch.zeros(NUM_DRAWS, dtype=torch.long),
        NUM_DRAWS,
        math.nan,
        proposal.familiar and check.efficiency >= _MIN_EFFICIENCY,
        "network alone",
        check,
        "" if proposal.familiar else _UNFAMILIAR,
    )
