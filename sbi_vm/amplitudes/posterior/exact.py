"""The exact posterior of the amplitudes, for any likelihood."""

from dataclasses import astuple, dataclass, replace
from typing import Literal

from torch import Tensor

from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.amplitudes.posterior.target import AmplitudeTarget
from sbi_vm.io.checkpoints import Record
from sbi_vm.priors.amplitude import AmplitudePrior, PriorKind
from sbi_vm.samplers import Draws, ImportanceCheck, correct, sample_smc
from sbi_vm.samplers.chains import resample
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column

__all__ = [
    "NUM_DRAWS",
    "BinPosterior",
    "Route",
    "exact_posterior",
    "scale_free_prior",
    "term_weights",
    "with_terms",
]

NUM_DRAWS = 4096
_MIN_EFFICIENCY = 0.6
Route = Literal["network + weights", "network + moves", "exact sampler", "network alone", "ml"]


@dataclass(frozen=True)
class BinPosterior:
    """Gauge-fixed draws `theta`, how they were found, and the checks of `Draws`.

    Attributes:
        importance: of the network's draws, if there were any.
        remark: why this route was taken, or what is wrong with its result.
        maximum: for maximum likelihood, the point about which errors are propagated linearly.
    """

    likelihood: Likelihood
    theta: Tensor
    mode: Tensor
    ess: float
    rhat: float
    converged: bool
    route: Route
    importance: ImportanceCheck | None = None
    remark: str = ""
    maximum: Tensor | None = None

    def record(self) -> Record:
        """All that a finished bin needs, since its likelihood follows from the files."""
        check = self.importance and astuple(self.importance)
        return {n: v for n, v in vars(self).items() if n != "likelihood"} | {"importance": check}

    @classmethod
    def from_record(cls, likelihood: Likelihood, record: Record) -> "BinPosterior":
        check = record["importance"] and ImportanceCheck(*record["importance"])
        return replace(cls(likelihood, **record), importance=check)

    @classmethod
    def of(cls, target: AmplitudeTarget, draws: Draws, route: Route) -> "BinPosterior":
        theta = target.monitor(draws.z)
        return cls(
            target.likelihood, theta, draws.mode, draws.ess, draws.rhat, draws.converged, route
        )


def scale_free_prior(
    likelihood: Likelihood, kind: PriorKind = "physical", t_prime: float | None = None
) -> AmplitudePrior:
    """A prior that says nothing about the overall size, near the size that the data show."""
    scale = likelihood.scale * (3 if kind == "box" else 1)
    return AmplitudePrior(likelihood.tier.name, kind, scale, t_prime, concentration=1)


def term_weights(likelihood: Likelihood, z: Tensor) -> tuple[Tensor, bool]:
    """Weights with mean one that add the further terms to draws; and whether they are even."""
    y = likelihood.deviation(bilinears_by_column(z, likelihood.tier))
    weights = z.shape[1] * likelihood.added(y).double().softmax(0)
    return weights, float(weights.square().mean()) < 1 / _MIN_EFFICIENCY


def with_terms(target: AmplitudeTarget, draws: Draws) -> Draws:
    """Draws from the target, given those from the Gaussian form of its likelihood."""
    if not target.likelihood.terms:
        return draws
    weights, even = term_weights(target.likelihood, draws.z)
    chosen = resample(weights)
    weighted = Draws.of(target, draws.z[:, chosen], draws.mode[chosen])
    if even and weighted.converged:
        return weighted
    return correct(target, weighted.z[:, ::4]).draws or sample_smc(target, len(chosen) // 8)


def exact_posterior(
    likelihood: Likelihood, prior: AmplitudePrior | None = None, num_particles: int = NUM_DRAWS // 8
) -> BinPosterior:
    """Sample prior × likelihood by tempering. The prior is `scale_free_prior` by default."""
    prior = prior or scale_free_prior(likelihood)
    target = AmplitudeTarget(likelihood, prior)
    draws = sample_smc(AmplitudeTarget(likelihood.gaussian, prior), num_particles)
    return BinPosterior.of(target, with_terms(target, draws), "exact sampler")
