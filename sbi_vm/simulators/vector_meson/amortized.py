"""Simulators for the embedding nets that read moments with a signature, or whole events."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import get_tier
from sbi_vm.simulators.vector_meson.detectors import Detector
from sbi_vm.simulators.vector_meson.family import random_detector
from sbi_vm.simulators.vector_meson.intensity import Events, basis, bilinears
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.response import Response
from sbi_vm.simulators.vector_meson.runs import Columns, Run, clas12_runs
from sbi_vm.simulators.vector_meson.signature import response_signature
from sbi_vm.simulators.vector_meson.simulator import VectorMesonSimulator

__all__ = ["EventSimulator", "FamilySimulator", "event_rows"]

_POOL_ROWS = 2**15


class FamilySimulator:
    """The paper's x: the features of `VectorMesonSimulator`, then the detector's signature.

    Args:
        detectors: how many to draw from the family, or the detectors themselves.
    """

    def __init__(
        self,
        tier: str = "unpolarized",
        detectors: int | Sequence[Detector] = 44,
        events: float = 10_000,
    ) -> None:
        if isinstance(detectors, int):
            detectors = [random_detector() for _ in range(detectors)]
        self.simulators = [VectorMesonSimulator(tier, events, detector) for detector in detectors]
        self.signatures = torch.stack([response_signature(detector) for detector in detectors])

    def __call__(self, theta: Tensor) -> Tensor:
        """Each row of theta gets a random detector."""
        rows = torch.as_tensor(theta).reshape(-1, theta.shape[-1])
        chosen, order = torch.randint(len(self.simulators), (len(rows),)).sort()
        parts = [self.simulators[index](rows[order[chosen == index]]) for index in chosen.unique()]
        x = torch.cat([torch.cat(parts), self.signatures[chosen]], 1)[order.argsort()]
        return x.reshape(*theta.shape[:-1], -1)


def event_rows(events: Events, weight: Tensor) -> Tensor:
    """A row for each event: the fields of `Events`, the weight, and a 1."""
    return torch.stack([*vars(events).values(), weight, torch.ones_like(weight)], -1).float()


class EventSimulator:
    """Reconstructed events, drawn from a fixed pool of MC rows. x has `event_rows`.

    x has a fixed length, so rows of weight 0 fill a short sample, and a long one is thinned and
    weighted up.

    Args:
        events: the expected number for isotropic decays with σ_T + εσ_L = 1.
    """

    def __init__(
        self,
        tier: str = "unpolarized",
        events: float = 200,
        detector: Detector | None = None,
        runs: Sequence[Run] | None = None,
    ) -> None:
        self.tier, self.length = get_tier(tier), int(1.5 * events) + 1
        self.runs = list(runs or clas12_runs(self.tier, "photon"))
        rows, designs = [], []
        for run in self.runs:
            mc = LabGenerator.of_angles(run, detector=detector).monte_carlo(_POOL_ROWS)
            response = Response.from_monte_carlo(mc, run, self.tier)
            reconstructed, true = response.in_random_states()
            rows.append(event_rows(reconstructed, torch.ones(len(response))))
            designs.append(basis(true, self.tier) * response.weight)
        self._rows, design = torch.cat(rows), torch.cat(designs, 1)
        self.luminosity = events / float(design[0].sum())
        self._design = self.luminosity * design

    def __call__(self, theta: Tensor) -> Tensor:
        theta = torch.as_tensor(theta, dtype=torch.float32)
        c = bilinears(self.tier.amplitudes(theta), self.tier).reshape(-1, len(self._design))
        x = torch.cat([self._draw(part) for part in c.split(64)])
        return x.reshape(*theta.shape[:-1], *x.shape[1:])

    def _draw(self, c: Tensor) -> Tensor:
        cumulative = (c @ self._design).clamp(min=0).cumsum(1)
        total = cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, total * torch.rand(len(c), self.length))
        x, count = self._rows[chosen.clamp(max=len(self._rows) - 1)], torch.poisson(total)
        x[..., -2] = (torch.arange(self.length) < count) * (count / self.length).clamp(min=1)
        return x

    def summarize(self, data: Sequence[Columns]) -> Tensor:
        """The x of real events, given for each run. It is thinned or filled to `length` too."""
        x = torch.cat(
            [
                event_rows(run.events(rows), rows.get("weight", torch.ones_like(rows["cos_theta"])))
                for run, rows in zip(self.runs, data, strict=True)
            ]
        )
        count, x = (
            len(x),
            torch.cat([x[torch.randperm(len(x))], self._rows[:1].expand(self.length, -1)]),
        )
        x[count:, -2] = 0
        x[:, -2] *= max(1, count / self.length)
        return x[: self.length]
