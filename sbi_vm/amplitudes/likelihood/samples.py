"""What the likelihood needs to know about one run in one bin."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from sbi_vm.amplitudes.events.rows import ScaleError
from sbi_vm.simulators.vector_meson.intensity import Events
from sbi_vm.simulators.vector_meson.response import Response, reversal_classes

__all__ = ["Foreign", "RunSample"]


@dataclass(frozen=True)
class Foreign:
    """Events in the data that this bin's amplitudes do not describe, as weighted MC rows.

    Attributes:
        expected: the signed number of events that each row stands for.
        shifts: its change when each named nuisance moves by 1σ. Runs share the names.
    """

    events: Events
    expected: Tensor
    shifts: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class RunSample:
    """One run's events in one bin, and the detector's response there."""

    events: Events
    weight: Tensor
    response: Response
    errors: tuple[ScaleError, ...] = ()
    foreign: tuple[Foreign, ...] = ()
    number: int = 1

    @cached_property
    def subtracted(self) -> tuple[Events, Tensor]:
        """The events and weights, followed by the foreign rows with negative weights."""
        events = sum((part.events for part in self.foreign), self.events)
        return events, torch.cat([self.weight, *(-part.expected for part in self.foreign)])

    @cached_property
    def count(self) -> float:
        return float(self.subtracted[1].double().sum())

    @cached_property
    def variance(self) -> float:
        """Of the count less its prediction, with the MC's share for isotropic decays."""
        from_mc = self.count**2 * self.response.relative_variance
        return float(self.subtracted[1].square().sum()) + from_mc

    @property
    def luminosity_error(self) -> float:
        return sum(error.size for error in self.errors if error.scales == "luminosity")

    def change(self, error: ScaleError) -> Tensor:
        """The relative change of each bilinear when a polarization moves by 1σ."""
        classes = reversal_classes(self.response.tier)
        return error.size * (classes % 2 if error.scales == "beam" else classes // 2)

    def rate(self, c: Tensor) -> Tensor:
        """The multiple of c that gives this run's count."""
        return c * self.count / float(self.response.yields @ c)
