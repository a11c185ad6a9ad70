"""What reading hands on: the data and the MC of one bin."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.response import Response, Shares
from sbi_vm.simulators.vector_meson.runs import Columns, Run

__all__ = ["BinRows", "RunRows", "ScaleError"]


@dataclass(frozen=True)
class ScaleError:
    """The relative error of a luminosity, or of the beam's or the target's polarization."""

    name: str
    scales: Literal["luminosity", "beam", "target"]
    size: float


@dataclass(frozen=True)
class RunRows:
    """One run's data and MC in one bin. The MC's `source_bin` is where a row was generated.

    Attributes:
        mc: a `share` of the rows in `mc_parts`, with the weight of them all.
    """

    number: int
    run: Run
    data: Columns
    mc: Columns
    luminosity: float
    shares: Shares
    errors: tuple[ScaleError, ...]
    mc_parts: Iterable[Columns] = ()
    share: float = 1.0

    def response(self, mc: Columns, tier: Tier) -> Response:
        return Response.from_monte_carlo(mc, self.run, tier, self.luminosity, self.shares)


@dataclass(frozen=True)
class BinRows:
    """Everything that the fit of one bin reads."""

    number: int
    tier: Tier
    absolute: bool
    runs: Sequence[RunRows]
    kinematics: dict[str, float]
