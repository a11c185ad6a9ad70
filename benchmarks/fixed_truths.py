"""Bias and coverage of `fit` at fixed physical truths, which its prior was not drawn from."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from scipy.stats import kstest
from torch import Tensor

from sbi_vm import fit
from sbi_vm.amplitudes.bin_fitter import BinFitter
from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.closure.coverage import against_truth, tally, worst_values
from sbi_vm.amplitudes.events.event_data import open_events
from sbi_vm.amplitudes.events.rows import BinRows
from sbi_vm.amplitudes.likelihood.joint import marginalize
from sbi_vm.amplitudes.likelihood.sums import BinSums
from sbi_vm.amplitudes.quantities import quantities
from sbi_vm.amplitudes.settings import load_analysis
from sbi_vm.pseudodata.angle_files import to_frame
from sbi_vm.seeding import seeded
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.gauge import fix_gauge
from sbi_vm.simulators.vector_meson.intensity import bilinears
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.models import shape_at
from sbi_vm.simulators.vector_meson.observables import isotropic_bilinears
from sbi_vm.simulators.vector_meson.response import Summary
from sbi_vm.simulators.vector_meson.runs import clas12_runs, concatenate

RHO = shape_at(torch.tensor(0.75), True)
NATURAL = torch.arange(18) % 9 < 5
# The best fit to COMPASS's ω at Q² = 1.16 GeV², in which U outweighs T11.
OMEGA = torch.tensor(
    [
        0.56,
        -0.53 + 0.12j,
        0.11 + 0.09j,
        -0.03 - 0.02j,
        -0.02 - 0.01j,
        0.56,
        -0.11,
        0.01 + 0.08j,
        -0.05 + 0.2j,
    ]
)


def with_U(ratio: float) -> Tensor:
    """The ρ⁰-like amplitudes, with all U scaled so that |U11|/T11 is this."""
    return RHO * torch.where(NATURAL, 1, ratio * RHO[0].abs() / RHO[5].abs())


TRUTHS = {f"U11/T11 = {ratio}": with_U(ratio) for ratio in (0, 0.1, 0.2, 0.35)}
TRUTHS |= {"ω-like": torch.cat([OMEGA, 0 * OMEGA]), "SCHC": RHO * (torch.arange(18) < 2)}


@dataclass(frozen=True)
class Case:
    """`background` events lie under the peak, and as many in a sideband."""

    truth: str
    events: int
    energies: int = 3
    tier: str = "unpolarized"
    background: int = 0

    @property
    def amplitudes(self) -> Tensor:
        return fix_gauge(TRUTHS[self.truth][: TIERS[self.tier].num_amplitudes], TIERS[self.tier])


SIZES = (300, 3000, 300_000)
CASES = {
    "unpolarized": [Case(t, n, e) for n in SIZES for t in TRUTHS for e in (1, 3)],
    "polarized": [
        Case(truth, 10_000, tier=tier)
        for tier in ("longitudinal", "full")
        for truth in ("U11/T11 = 0", "U11/T11 = 0.2")
    ],
    "sidebands": [Case("U11/T11 = 0.2", 460, background=600)],
}
AS_SUMS = 100_000


@cache
def experiment(case: Case) -> tuple[list[LabGenerator], BinRows, BinFitter]:
    """The MC is a quadrature, whose error is negligible, and so can serve every toy."""
    runs = clas12_runs(TIERS[case.tier])
    runs = runs if case.energies == 3 else runs[-1:]
    generators = [LabGenerator.of_angles(run, case.amplitudes) for run in runs]
    accepted = sum(len(generator.data(1e5)["t"]) for generator in generators)
    luminosity = 1e5 * case.events / accepted
    points = 2 ** int(np.clip(np.log2(60 * case.events / len(runs)), 13, 21))
    tables = [
        asdict(g.run)
        | {"data": to_frame(g.data(luminosity)), "mc": to_frame(g.quadrature(points))}
        | {"luminosity": luminosity}
        for g in generators
    ]
    settings = load_analysis({"meson": "rho0", "run": tables})
    with open_events(settings) as events:
        return generators, events.rows(0), BinFitter(settings, "auto", None, False, "cpu")


@cache
def _control(case: Case) -> tuple[Summary, Tensor]:
    """Functions of the event, and the exact mean of their sums."""
    _, rows, _ = experiment(case)
    c = bilinears(case.amplitudes.cdouble(), rows.tier)
    summary = Summary(
        rows.tier, c + (0.05 + 2 * case.background / case.events) * isotropic_bilinears(rows.tier)
    )
    return summary, sum(
        r.response(r.mc, rows.tier).fold(summary, 0 * c).matrix for r in rows.runs
    ) @ c


def with_new_events(case: Case) -> tuple[BinSums, Tensor]:
    """A toy's sums, and statistics of mean zero that hold most of its luck."""
    generators, rows, fitter = experiment(case)
    runs = []
    for generator, run in zip(generators, rows.runs, strict=True):
        parts = [generator.data(run.luminosity)]
        for _ in range(2 * bool(case.background)):
            parts.append(_isotropic(generator, case.background / len(generators)))
        data = [
            part | {"weight": torch.full_like(part["t"], weight)}
            for part, weight in zip(parts, (1.0, 1.0, -1.0), strict=False)
        ]
        runs.append(
            replace(run, data={n: v for n, v in concatenate(data).items() if n in run.data})
        )
    summary, mean = _control(case)
    luck = sum(summary.total(run.run.events(run.data), run.data["weight"]) for run in runs) - mean
    return fitter.sum(replace(rows, runs=runs)).sums, luck


def _isotropic(generator: LabGenerator, expected: float) -> dict[str, Tensor]:
    count = int(torch.poisson(torch.tensor(expected)))
    seen = replace(generator, model=None).data(6 * expected + 100)
    return {name: values[:count] for name, values in seen.items()}


@cache
def one_set_of_sums(case: Case) -> BinSums:
    return with_new_events(case)[0]


def with_new_sums(case: Case) -> tuple[BinSums, Tensor]:
    """So many events have Gaussian sums, which are drawn directly."""
    sums = one_set_of_sums(case)
    problem, model = sums.problem, sums.model
    c = bilinears(case.amplitudes.cdouble(), model.tier) / sums.scale**2
    true = problem.mean.clone()
    true[: len(c)] = c - sums.reference
    residual = problem.jacobian @ true
    noise = torch.randn(problem.fitted, dtype=torch.float64)
    residual[: problem.fitted] += noise
    return replace(sums, problem=replace(problem, residual=residual)), noise[sums.auxiliary :]


def scored(fitted: FittedBin, amplitudes: Tensor) -> pd.DataFrame:
    tier = fitted.conventions.tier
    theta = tier.parameters(fix_gauge(amplitudes, tier))
    truth = quantities(theta, fitted.kinematics["epsilon"], fitted.conventions).iloc[0]
    table = against_truth(fitted, truth)
    return table.assign(p=fitted.best_fit.goodness.p_value, exact=fitted.posterior.converged)


def toys_of(case: Case, seed: int, count: int) -> list[pd.DataFrame]:
    torch.set_num_threads(1)
    with seeded(seed, *CASES_IN_ORDER[case]):
        tables, lucks, fitter = [], [], experiment(case)[2]
        for _ in range(count):
            sums, luck = (with_new_sums if case.events > AS_SUMS else with_new_events)(case)
            fitted = fitter.fit((marginalize({0: sums})[0][0], None, None))
            tables.append(scored(fitted, case.amplitudes[None]))
            lucks.append(luck.numpy())
    experiment.cache_clear()
    # Regressing the pulls on the luck gives their mean far more precisely than averaging does.
    pulls = pd.concat([table.set_index("quantity")["pull"] for table in tables], axis=1).fillna(0)
    design = np.column_stack([np.ones(count), np.array(lucks) / np.std(lucks, 0).clip(1e-9)])
    bias = pd.Series(np.linalg.lstsq(design, pulls.to_numpy().T, rcond=1e-2)[0][0], pulls.index)
    return [table.assign(bias=table["quantity"].map(bias)) for table in tables]


CASES_IN_ORDER = {
    case: (study, number)
    for study, cases in enumerate(CASES.values())
    for number, case in enumerate(cases)
}


def varying(Q2: Tensor, xB: Tensor, t: Tensor) -> Tensor:
    """T00/T11 ∝ Q with a turning phase, T01 ∝ √−t, and a cross section ∝ exp(−2.2|t|)."""
    amplitudes = RHO[:9].repeat(len(t), 1)
    amplitudes[:, 1] *= (Q2 / 2).sqrt() * torch.exp(-0.3j * (Q2 - 2))
    amplitudes[:, 2:4] *= (-t / 0.75).sqrt()[:, None]
    amplitudes[:, 4] *= -t / 0.75
    return amplitudes * (torch.exp(1.1 * t) * (1 - xB) / (1 + Q2))[:, None]


Q2_EDGES, MINUS_T_EDGES = (1.2, 2.0, 3.6), (0.3, 0.7, 1.5)


def varying_toys(seed: int, number: int, count: int) -> list[pd.DataFrame]:
    """One bin of 250,000 new events each time, with a new flat MC four times as large."""
    torch.set_num_threads(1)
    Q2, minus_t = Q2_EDGES[number // 2 :][:2], MINUS_T_EDGES[number % 2 :][:2]
    cell = {"Q2": Q2, "xB": (0.36, 0.44), "t": (-minus_t[1], -minus_t[0])}
    runs = clas12_runs(TIERS["unpolarized"])
    generators, tables = [LabGenerator.of_angles(run, varying, **cell) for run in runs], []
    with seeded(seed, len(CASES), number):
        luminosity = 250_000 * 1e6 / sum(len(g.data(1e6)["t"]) for g in generators)
        for toy in range(count):
            settings = [
                asdict(g.run)
                | {"data": to_frame(g.data(luminosity)), "mc": to_frame(g.monte_carlo(800_000))}
                | {"luminosity": luminosity}
                for g in generators
            ]
            analysis = {"meson": "rho0", "run": settings}
            (fitted,) = fit(analysis, cross_checks=False, seed=toy, progress=False).bins
            point = (torch.tensor([fitted.kinematics[name]]) for name in ("Q2", "xB", "t"))
            tables.append(scored(fitted, varying(*point)).assign(bin=number))
    return tables


def describe(tables: list[pd.DataFrame]) -> str:
    worst, every = worst_values(tally(tables)), pd.concat(tables)
    cells = [
        f"{row['value']:.3f} {row['quantity']}{' MISSED' * (row['beyond'] > 1e-9)}"
        for _, row in worst.iterrows()
    ]
    if "bias" in every:
        steady = worst_values(tally([table.assign(pull=table["bias"]) for table in tables]))
        cells += [
            f"regressed: {row['value']:.2f} {row['quantity']}"
            for _, row in steady.iloc[[0, 3]].iterrows()
        ]
    per_toy = pd.DataFrame([table.iloc[0] for table in tables])
    physical = every[~every["quantity"].str.match("abs_|free_|(re|im)_U")]
    cells.append(f"pull RMS {np.sqrt(np.mean(physical['pull'] ** 2)):.2f}")
    cells.append(f"uniform p: {kstest(per_toy['p'], 'uniform').pvalue:.2g}")
    cells.append(f"{(per_toy['p'] < 1e-3).sum()} alarms, {(~per_toy['exact']).sum()} unconverged")
    return " | ".join(cells)


def studies(options: argparse.Namespace) -> Iterator[tuple[str, Callable[..., object], tuple]]:
    for name in options.studies:
        if name == "varying":
            for number in range(4):
                yield (
                    f"varying, bin {number}",
                    varying_toys,
                    (options.seed, number, options.toys // 4),
                )
        for case in CASES.get(name, []):
            if case.events in (options.events or [case.events]):
                yield (
                    ", ".join(map(str, asdict(case).values())),
                    toys_of,
                    (case, options.seed, options.toys),
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", default=[*CASES, "varying"])
    parser.add_argument("--events", nargs="+", type=int, help="only the cases of these sizes")
    parser.add_argument("--toys", type=int, default=200)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--output", type=Path, help="a folder for every toy's pulls")
    options = parser.parse_args()
    names, functions, arguments = zip(*studies(options), strict=True)
    calls = (delayed(f)(*a) for f, a in zip(functions, arguments, strict=True))
    print("case | mean pull | 68% | 95% | free mean pull | limits")
    of_varying = []
    for name, tables in zip(
        names, Parallel(options.jobs, return_as="generator")(calls), strict=True
    ):
        print(f"{name} | {describe(tables)}", flush=True)
        of_varying += tables * name.startswith("varying")
        if options.output:
            pd.concat(tables).to_parquet(options.output / f"{name.replace('/', ' over ')}.parquet")
    if of_varying:
        print(f"varying, all bins | {describe([table.assign(bin=0) for table in of_varying])}")


if __name__ == "__main__":
    main()
