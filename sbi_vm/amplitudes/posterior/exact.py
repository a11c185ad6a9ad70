"""The exact posterior of the amplitudes, for any likelihood."""

from dataclasses import astuple, dataclass, replace
from typing import Literal

from torch import Tensor

from sbi_vm.amplitudes.likelihood.forms import Likelihood
from sbi_vm.amplitudes.posterior.target import AmplitudeTarget
from sbi_vm.io.checkpoints import Record
from sbi_vm.priors.amplitude import AmplitudePrior, PriorKind
from sbi_vm.samplers import Draws, ImportanceCheck, sample_smc

__all__ = ["NUM_DRAWS", "BinPosterior", "Route", "exact_posterior", "scale_free_prior"]

NUM_DRAWS = 4096
Route = Literal["network + weights", "network + moves", "exact sampler", "network alone", "ml"]


@dataclass(frozen=True)
class BinPosterior:
    """Gauge-fixed draws `theta`, how they were found, and the checks of `Draws`.

    If the likelihood has no scale, only the direction of each draw has a meaning.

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
    likelihood: Likelihood, kind: PriorKind = "hierarchical", t_prime: float | None = None
) -> AmplitudePrior:
    """A prior that says nothing about the overall size, near the size that the data show."""
    scale = (likelihood.scale or 1) * (3 if kind == "box" else 1)
    return AmplitudePrior(likelihood.tier.name, kind, scale, t_prime, concentration=1)


def exact_posterior(
    likelihood: Likelihood, prior: AmplitudePrior | None = None, num_particles: int = NUM_DRAWS // 8
) -> BinPosterior:
    """Sample prior × likelihood by tempering. The prior is `scale_free_prior` by default."""
    target = AmplitudeTarget(likelihood, prior or scale_free_prior(likelihood))
    return BinPosterior.of(target, sample_smc(target, num_particles), "exact sampler")
