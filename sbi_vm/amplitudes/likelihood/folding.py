"""Sums over one run's events, and what its MC predicts for them.

The sums are of the optimal observables f = g/W_ref times the model's kinematic functions, and then
of a few functions of the reconstructed event alone. Their mean passes over every MC row. Its
derivatives and the covariance only multiply small things, and use a sample of the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from sbi_vm.amplitudes.column_names import TRUE
from sbi_vm.amplitudes.events.rows import RunRows
from sbi_vm.amplitudes.likelihood.model import Model, coordinates, pick
from sbi_vm.parallel import in_threads
from sbi_vm.seeding import spread_rows
from sbi_vm.simulators.vector_meson.intensity import Events, basis, row_chunks
from sbi_vm.simulators.vector_meson.runs import Columns, select

__all__ = ["Histograms", "Observables", "Sample", "mean_sums"]

# Events in. Out: the cell of each event in each histogram, and the number of cells in all.
type Histograms = Callable[[Events], tuple[Tensor, int]]
type Terms = list[tuple[Tensor, Tensor]]


def _products(terms: Terms) -> Tensor:
    return torch.cat([(shapes[:, None] * angular).flatten(0, 1) for shapes, angular in terms])


def _parts(columns: Columns) -> list[Columns]:
    chunks = row_chunks(len(columns["weight"]))
    return [{name: values[rows] for name, values in columns.items()} for rows in chunks]


@dataclass(frozen=True)
class Observables:
    """In order: the optimal observables, 1, the envelope's monomials, and any histograms' cells.

    Attributes:
        divisor: the bilinears of W_ref.
    """

    model: Model
    divisor: Tensor
    histograms: Histograms | None

    def terms(self, x: Tensor, events: Events) -> Terms:
        # The S wave's own square has no angular functions that the meson lacks.
        return self.model.terms(x, events)[:2]

    def plain(self, x: Tensor, events: Events) -> Tensor:
        """Those that do not depend on helicity and spin."""
        rows = [x.new_ones(1, len(events)), self.model.monomials(x)]
        if self.histograms:
            cells, count = self.histograms(events)
            rows.append(torch.zeros(count, len(events)).scatter_(0, cells, 1.0))
        return torch.cat(rows)

    def of_each(self, terms: Terms, plain: Tensor) -> Tensor:
        density = self.divisor @ terms[0][1]
        return torch.cat([_products([(shapes, g / density) for shapes, g in terms]), plain])

    def of_data(self, run: RunRows, columns: Columns) -> Tensor:
        x, events = self.model.offsets(columns), run.run.events(columns)
        return self.of_each(self.terms(x, events), self.plain(x, events))

    def _total(self, x: Tensor, events: Events, signs: Tensor, expected: Tensor) -> Tensor:
        """Over rows, and over states with these `signs` and `expected` numbers of events."""
        terms = self.terms(x, events)
        factor = signs.T @ (expected / ((signs * self.divisor) @ terms[0][1]))
        sums = [(shapes @ g.mul_(factor).T).flatten() for shapes, g in terms]
        return torch.cat([*sums, self.plain(x, events) @ expected.sum(0)]).double()

    def over_data(self, run: RunRows) -> Tensor:
        def of_part(part: Columns) -> Tensor:
            signs = torch.ones(1, len(self.divisor))
            x, events = self.model.offsets(part), run.run.events(part)
            return self._total(x, events, signs, part["weight"][None])

        return reduce(add, map(of_part, _parts(run.data)))

    def resampled(self, run: RunRows, count: int) -> Tensor:
        """The change of the sums in each of some Poisson bootstrap replicates."""
        rows, total = torch.arange(len(run.data["weight"]) if count else 0), torch.zeros(())
        for part in row_chunks(len(rows)):
            columns = select(run.data, rows[part])
            change = torch.poisson(torch.ones(len(columns["weight"]), count)) - 1
            total = total + (self.of_data(run, columns) * columns["weight"]) @ change
        return total.double()

    def over_mc(self, run: RunRows, mc: Columns, coefficients: Tensor) -> Tensor:
        """The mean sums from these rows, given the bilinears of all the model's terms."""
        model, total = self.model, torch.zeros((), dtype=torch.float64)
        response = run.response(mc, model.tier)
        signs, rows_of_c = response.signs, coefficients.float().view(-1, len(self.divisor))
        for rows, part in zip(row_chunks(len(response)), _parts(mc), strict=True):
            x = model.offsets(part, TRUE)
            terms = model.terms(x, response.true[rows])
            W = torch.zeros(())
            blocks = rows_of_c.split([len(shapes) for shapes, _ in terms])
            for (shapes, g), c in zip(terms, blocks, strict=True):
                W = W + ((signs[:, None] * c) @ g).mul_(shapes).sum(1)
            expected = W * response.shares[:, None] * (response.weight[rows] * model.envelope(x))
            seen = model.offsets(part), response.reconstructed[rows]
            total = total + self._total(*seen, signs, expected)
        return total


def mean_sums(observables: Observables, run: RunRows, coefficients: Tensor) -> Tensor:
    """`over_mc` of all the run's rows, also of those that are not held in memory."""
    held = len(run.mc["weight"])
    slices = [slice(start, start + 2**16) for start in range(0, held, 2**16)]
    parts = run.mc_parts or ({name: v[rows] for name, v in run.mc.items()} for rows in slices)
    return reduce(add, in_threads(lambda mc: observables.over_mc(run, mc, coefficients), parts))


class Folded(NamedTuple):
    """The derivatives of the mean sums, and two parts of their covariance.

    Attributes:
        fed: the derivatives by the bilinears of the rows from each other bin.
    """

    jacobian: Tensor
    poisson: Tensor
    finite_mc: Tensor
    fed: dict[int, Tensor]


class Sample:
    """Some MC rows of one run, chosen by their weight, and each in one helicity and spin state."""

    def __init__(self, model: Model, run: RunRows, count: int) -> None:
        self.model, self.run = model, run
        weight = run.luminosity * run.mc["weight"] * model.envelope(model.offsets(run.mc, TRUE))
        rows, self.weight = pick(weight, count)
        self._own_weight, self.columns = run.share * weight[rows], select(run.mc, rows)
        self.effective_rows = min(count, float(weight.abs().sum() ** 2 / weight.square().sum()))
        response = run.response(self.columns, model.tier)
        self._seen, self._true = response.reconstructed, response.true
        # The golden ratio deals the states out evenly, also among the copies of one row.
        places = (torch.arange(count, dtype=torch.float64) * 0.6180339887498949 % 1).float()
        self._states = torch.searchsorted(response.shares.cumsum(0)[:-1], places)
        self._signs, self._mean_signs = (
            response.signs.T,
            (response.shares @ response.signs)[:, None],
        )

    @cached_property
    def _bases(self) -> tuple[Tensor, Tensor]:
        signs = self._signs[:, self._states]
        return basis(self._seen, self.model.tier) * signs, basis(
            self._true, self.model.tier
        ) * signs

    @cached_property
    def yields(self) -> Tensor:
        """The expected number of events is `yields @ c`."""
        return (self._bases[1] @ self.weight).double()

    @cached_property
    def _some_data(self) -> tuple[Tensor, Tensor]:
        """The basis functions and the weights of about as many events as there are rows."""
        total = len(self.run.data["weight"])
        rows = torch.from_numpy(spread_rows(total, 2 * len(self.weight)))
        data = select(self.run.data, rows)
        weight = data["weight"] * (total / max(len(rows), 1))
        return basis(self.run.run.events(data), self.model.tier), weight

    def moments(self, divisor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Σ g/W over the data, for W of these bilinears; its mean's matrix; and its covariance."""
        (seen, true), (data, weight), divisor = self._bases, self._some_data, divisor.float()
        f = seen / (divisor @ seen)
        found = data @ (weight / (divisor @ data)), (f * self.weight) @ true.T
        covariance = (f * (self.weight.abs() * (divisor @ true))) @ f.T
        return found[0].double(), found[1].double(), covariance.double()

    def fold(self, observables: Observables, c: Tensor, own: int | None = None) -> Folded:
        """At the bilinears c. Given its `own` bin's number, the others' rows are told apart."""
        model, c, totals = self.model, c.float(), [torch.zeros(())] * 3
        nowhere = torch.full_like(self.weight, -1)
        sources = nowhere if own is None else self.columns.get("source_bin", nowhere)
        fed: dict[int, Tensor] = {}
        for rows, part in zip(row_chunks(len(self.weight)), _parts(self.columns), strict=True):
            x, seen_x = model.offsets(part, TRUE), model.offsets(part)
            true, seen = (
                model.terms(x, self._true[rows]),
                observables.terms(seen_x, self._seen[rows]),
            )
            plain, weight = observables.plain(seen_x, self._seen[rows]), self.weight[rows]
            signs = self._signs[:, self._states[rows]]
            f = observables.of_each([(shapes, g * signs) for shapes, g in seen], plain)
            by_terms = _products([(shapes, g * (signs * weight)) for shapes, g in true])
            expected = c @ by_terms[: len(c)]
            # A row stands for all states at once, so only their mean fluctuates with it.
            mean = observables.of_each([(s, g * self._mean_signs) for s, g in seen], plain)
            mean *= (c @ (true[0][1] * self._mean_signs)) * (weight * self._own_weight[rows]).sqrt()
            even, finite = mean.any(1).nonzero(), torch.zeros(len(f), len(f))
            finite[even, even.T] = mean[even[:, 0]] @ mean[even[:, 0]].T
            jacobian = f @ torch.cat([by_terms, model.monomials(x) * expected]).T
            found = jacobian, (f * expected.abs()) @ f.T, finite
            totals = [total + part for total, part in zip(totals, found, strict=True)]
            for source in set(sources[rows].long().unique().tolist()) - {-1, own}:
                chosen = (sources[rows] == source).nonzero()[:, 0]
                fed[source] = fed.get(source, 0) + f[:, chosen] @ by_terms[: len(c), chosen].T
        jacobian, poisson, finite = (total.double() for total in totals)
        return Folded(jacobian, poisson, finite, {n: part.double() for n, part in fed.items()})

    def origin(self, source: int) -> tuple[Tensor, Tensor]:
        """The weighted sum of the true `coordinates` of the rows from a bin, and their weight."""
        weight = self.weight.abs() * (self.columns.get("source_bin", torch.tensor(-1)) == source)
        return coordinates(self.columns, self.model.names, TRUE) @ weight, weight.sum()
