"""Pseudo-data from a user's own MC."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_vm.amplitudes.column_names import TRUE
from sbi_vm.amplitudes.events.rows import BinRows, RunRows
from sbi_vm.simulators.vector_meson.intensity import basis, row_chunks
from sbi_vm.simulators.vector_meson.response import reversal_classes
from sbi_vm.simulators.vector_meson.runs import Columns, concatenate, select

__all__ = ["Rates", "ToyMaker"]

# A bin's number, a run and some of its MC rows in. Out: the bilinears of each row, as a column,
# times its events for unit MC weight.
type Rates = Callable[[int, RunRows, Columns], Tensor]

_STATES = ("helicity", "target_spin")


@dataclass(frozen=True)
class ToyMaker:
    """Each toy has the runs' own backgrounds, and scale errors that all its bins share."""

    bins: Mapping[int, BinRows]
    expected: Mapping[tuple[int, int], Tensor]

    @classmethod
    def of(cls, bins: Mapping[int, BinRows], rates: Rates) -> "ToyMaker":
        # Toys are drawn from the rows in memory, so only those may describe them.
        held = {
            number: replace(rows, runs=[replace(r, mc_parts=(), share=1.0) for r in rows.runs])
            for number, rows in bins.items()
        }
        expected = {
            (number, run.number): _by_class(rows, run, rates)
            for number, rows in held.items()
            for run in rows.runs
        }
        return cls(held, expected)

    def with_the_datas_yields(self) -> "ToyMaker":
        """For runs of unknown luminosity."""
        counts = {
            (number, run.number): run.data["weight"].sum().clamp(min=0)
            for number, rows in self.bins.items()
            for run in rows.runs
        }
        totals = {run: torch.zeros(2) for _, run in counts}
        for key, count in counts.items():
            totals[key[1]] += torch.stack([count, self.expected[key][0].sum()])
        scaled = {
            key: e * totals[key[1]][0] / totals[key[1]][1] for key, e in self.expected.items()
        }
        return replace(self, expected=scaled)

    def __call__(self) -> dict[int, BinRows]:
        errors = {e.name: e for rows in self.bins.values() for r in rows.runs for e in r.errors}
        factors = {name: float((e.size * torch.randn(())).exp()) for name, e in errors.items()}
        return {
            number: replace(rows, runs=[self._run(rows, run, factors) for run in rows.runs])
            for number, rows in self.bins.items()
        }

    def _run(self, rows: BinRows, run: RunRows, factors: Mapping[str, float]) -> RunRows:
        scales = dict.fromkeys(("luminosity", "beam", "target"), 1.0)
        for error in run.errors:
            scales[error.scales] *= factors[error.name]
        states, shares = (
            torch.tensor(list(run.shares)).float(),
            torch.tensor(list(run.shares.values())),
        )
        helicity, spin = (states * torch.tensor([scales["beam"], scales["target"]])).T
        signs = torch.stack([torch.ones_like(spin), helicity, spin, helicity * spin], 1)
        by_state = (shares / shares.sum())[:, None] * signs @ self.expected[rows.number, run.number]
        weight = run.data["weight"]
        positive = weight.clamp(min=0)
        unit = float(positive.square().sum() / positive.sum()) if positive.any() else 1.0
        # Resampling the MC gives the toy the fluctuation that real data have against it.
        copies = torch.poisson(torch.ones(by_state.shape[1]))
        counts = torch.poisson(by_state.clamp(min=0) * copies * (scales["luminosity"] / unit))
        state, row = torch.unravel_index(
            torch.repeat_interleave(counts.flatten().long()), counts.shape
        )
        names = [name for name in run.data if name in run.mc]
        signal = {name: run.mc[name][row] for name in names}
        signal |= {
            name: states[state, axis] for axis, name in enumerate(_STATES) if name in run.data
        }
        signal["weight"] = torch.full((len(row),), unit)
        # Sidebands stand for the background under the peak, and are drawn afresh themselves.
        sidebands = select({name: run.data[name] for name in signal}, (weight < 0).nonzero()[:, 0])
        under, beside = (
            select(sidebands, torch.repeat_interleave(torch.poisson(mean).long()))
            for mean in (-sidebands["weight"] / unit, torch.ones_like(sidebands["weight"]))
        )
        under["weight"] = torch.full_like(under["weight"], unit)
        return replace(run, data=concatenate([signal, under, beside]))


def _by_class(rows: BinRows, run: RunRows, rates: Rates) -> Tensor:
    """The events from each MC row in the +1 states, split by the terms' reversal class."""
    classes, parts = reversal_classes(rows.tier), []
    for chunk in row_chunks(len(run.mc["weight"])):
        mc = {name: values[chunk] for name, values in run.mc.items()}
        terms = (
            rates(rows.number, run, mc) * basis(run.run.events(mc, TRUE), rows.tier) * mc["weight"]
        )
        parts.append(torch.zeros(4, terms.shape[1]).index_add_(0, classes, terms.float()))
    return torch.cat(parts, 1)
