"""The trained models that serve every bin and detector.

A model sees a bin only as an estimate of the bilinears with its precision. A short search finds
the maxima of the posterior, and the diffusion draws the shape around each of them.
"""

import json
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from scipy.stats import chi2
from torch import Tensor

from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.amplitudes.network.pairs import REACH, choose, images
from sbi_vm.ddpm.estimator import DiffusionEstimator
from sbi_vm.ddpm.storage import load_estimator
from sbi_vm.embeddings.local_fit import LocalFit, Measurement
from sbi_vm.errors import InputError
from sbi_vm.io.output import check_format
from sbi_vm.priors.amplitude import AmplitudePrior, PriorKind
from sbi_vm.simulators.vector_meson.amplitudes import Tier, get_tier, to_components
from sbi_vm.simulators.vector_meson.detectors import Detector
from sbi_vm.simulators.vector_meson.gauge import fix_gauge
from sbi_vm.simulators.vector_meson.precision import square_root
from sbi_vm.simulators.vector_meson.runs import Columns
from sbi_vm.simulators.vector_meson.signature import distance_from, response_signature

__all__ = ["AmplitudeModel", "Proposal"]

_SHIPPED = Path(__file__).parents[2] / "data/models"
_STARTS, _ITERATIONS = 24, 16
_MOST_MAXIMA = 6
_IMPLAUSIBLE = 1e-9
_NEGLIGIBLE = 8.0  # in log evidence


@dataclass(frozen=True)
class AmplitudeModel:
    """One network, or an ensemble, for one tier and one prior."""

    tier: Tier
    members: Sequence[DiffusionEstimator]
    signatures: Tensor
    device: str = "cpu"
    prior: PriorKind = "physical"

    @classmethod
    def load(cls, folder: str | Path) -> "AmplitudeModel":
        """Read a folder that `train` wrote."""
        try:
            description = json.loads((Path(folder) / "network.json").read_text("utf-8"))
            check_format(description)
            tier, signatures = get_tier(description["tier"]), description["signatures"]
            names = [f"member_{index}" for index in range(description["members"])]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{folder}: cannot load the model: {error}. Give a folder that `train` finished."
            ) from error
        members = [load_estimator(Path(folder) / name, None, None) for name in names]
        # The first models knew one prior, and did not name it.
        return cls(
            tier, members, torch.tensor(signatures), prior=description.get("prior", "hierarchical")
        )

    @staticmethod
    @cache
    def shipped(tier: str) -> "AmplitudeModel":
        return AmplitudeModel.load(_SHIPPED / get_tier(tier).name)

    def to(self, device: str) -> "AmplitudeModel":
        if device == self.device:
            return self
        return replace(self, members=[deepcopy(m).to(device) for m in self.members], device=device)

    def distance(self, detector: Detector | Columns) -> float:
        """How far a toy detector, or an MC sample, lies from the nearest training detector."""
        return distance_from(response_signature(detector), self.signatures)

    @torch.no_grad()
    def propose(self, likelihood: Likelihood, separation: float = REACH / 2) -> "Proposal":
        """The network's posterior for one bin.

        Args:
            separation: maxima closer than this many local widths count as one.
        """
        if likelihood.tier != self.tier:
            raise InputError(
                f"The model is for the {self.tier.name} tier, but these runs need "
                f"{likelihood.tier.name}. Train one with --tier {likelihood.tier.name}."
            )
        measurement = _measurement(likelihood)
        prior = AmplitudePrior(self.tier.name)
        random = to_components(self.tier.amplitudes(prior.sample((1, _STARTS))))
        starts = torch.cat(
            [measurement.spectral_start(), random + 0.05 * torch.randn_like(random)], 1
        )
        maxima = LocalFit.at(measurement, measurement.descend(starts, _ITERATIONS))
        return Proposal(self, likelihood, measurement, _distinct(measurement, maxima, separation))


def _measurement(likelihood: Likelihood) -> Measurement:
    """The Gaussian form, to first order in c."""
    design = likelihood.design
    root = square_root(design.T @ design)
    information = design.T @ (likelihood.observed + design @ likelihood.reference)
    observed = root @ information / root.square().sum(1).clamp(min=1e-300)
    return Measurement(likelihood.tier, root[None].float(), observed[None, None].float())


def _distinct(measurement: Measurement, maxima: LocalFit, separation: float) -> LocalFit:
    """The weightiest maximum of each neighbourhood."""
    evidence = maxima.log_evidence[0].nan_to_num(-torch.inf)
    order = evidence.argsort(descending=True)
    order = order[evidence[order] >= evidence.max() - _NEGLIGIBLE]
    maxima = maxima[order]
    others = images(measurement.tier, maxima.theta[0])[:, :, None, None]
    apart = (maxima.whiten(measurement, others).abs().amax(-1).amin(0)[:, 0] > separation).tolist()
    kept: list[int] = []
    for index, row in enumerate(apart):
        if all(row[earlier] for earlier in kept):
            kept.append(index)
    return maxima[torch.tensor(kept[:_MOST_MAXIMA])]


@dataclass(frozen=True)
class Proposal:
    """What the network alone says of one bin."""

    model: AmplitudeModel
    likelihood: Likelihood
    measurement: Measurement
    maxima: LocalFit

    @property
    def familiar(self) -> bool:
        """Whether the best maximum's features and χ² are like those of the training simulations."""
        features = self.maxima.features[0, 0].to(self.model.device)
        outside = any(member.x_scaler.outside(features).any() for member in self.model.members)
        amplitudes = self.model.tier.amplitudes(self.maxima.theta)
        misfit = -2 * float(self.measurement.log_likelihood(amplitudes).max())
        plausible = chi2.sf(misfit, int(self.measurement.root.any(-1).sum())) > _IMPLAUSIBLE
        return bool(features.isfinite().all() and plausible and not outside)

    def _shares(self, flattening: float = 1.0) -> Tensor:
        return (flattening * self.maxima.log_evidence[0]).nan_to_num(-1e30).softmax(0)

    def _groups(self, count: int, shares: Tensor) -> list[tuple[int, DiffusionEstimator, int]]:
        """Which maximum and which member draw how many."""
        members = self.model.members
        picks = torch.multinomial(shares.repeat_interleave(len(members)), count, replacement=True)
        sizes = enumerate(picks.bincount().tolist())
        return [(i // len(members), members[i % len(members)], n) for i, n in sizes if n]

    def sample(self, count: int, flattening: float = 1.0) -> Tensor:
        """Gauge-fixed draws. `flattening` below 1 gives light maxima more than their share."""
        tier, draws = self.model.tier, []
        for index, member, size in self._groups(count, self._shares(flattening)):
            fit = self.maxima[torch.tensor([index])]
            features = fit.features[0].to(self.model.device)
            white = member.sample(torch.Size([size]), features)[:, None].cpu()
            options = images(tier, fit.unwhiten(self.measurement, white))
            chosen = choose(options, self.measurement.log_likelihood(tier.amplitudes(options)))
            draws.append(chosen.flatten(0, -2))
        order = torch.randperm(count)
        amplitudes = fix_gauge(tier.amplitudes(torch.cat(draws)[order].double()), tier)
        return self.likelihood.scale * tier.parameters(amplitudes)

    def log_weights(self, count: int, prior: AmplitudePrior) -> Tensor:
        """The posterior's density over the network's, for fresh draws."""
        tier, shares, weights = self.model.tier, self._shares(), []
        for index, member, size in self._groups(count, shares):
            fit = self.maxima[torch.tensor([index])]
            features = fit.features[0].to(self.model.device)
            white, log_q = map(Tensor.cpu, member.sample_and_log_prob(torch.Size([size]), features))
            options = images(tier, fit.unwhiten(self.measurement, white[:, None]))
            folding = (-fit.whiten(self.measurement, options).square().sum(-1) / 2).log_softmax(0)
            options = options[:, :, 0, 0].double()
            theta = self.likelihood.scale * options
            log_p = self.likelihood.log_prob(theta).logsumexp(0)
            log_p += prior.log_prob(theta[0]) + folding[0].flatten()
            log_jacobian = fit.factor[0, 0].diagonal().log().sum()
            weights.append(log_p - log_q[:, 0] - log_jacobian - shares[index].log())
        return torch.cat(weights)
