"""Pseudo-data and Monte Carlo as angles, with settings that are ready to fit."""

import math
from itertools import pairwise
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from sbi_vm.amplitudes.quantities import Conventions, quantities
from sbi_vm.amplitudes.settings import MesonName, TierName
from sbi_vm.errors import InputError
from sbi_vm.io.folders import claimed, staged
from sbi_vm.io.products import PSEUDO_DATA
from sbi_vm.seeding import seeded
from sbi_vm.simulators.vector_meson.amplitudes import Tier, get_tier
from sbi_vm.simulators.vector_meson.gauge import fix_gauge
from sbi_vm.simulators.vector_meson.intensity import bilinears
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.models import shape_at
from sbi_vm.simulators.vector_meson.response import Response
from sbi_vm.simulators.vector_meson.runs import Columns, Run, clas12_runs

__all__ = [
    "check_size",
    "example_theta",
    "file_name",
    "generate",
    "run_table",
    "to_frame",
    "write_settings",
]

_MOST_ROWS = 200_000_000
_MINUS_T_EDGES = (0.6, 0.9, 1.2, 1.5, 1.8)


def example_theta(tier: Tier, meson: MesonName, minus_t: float) -> Tensor:
    """Invented amplitudes of a realistic size. Only the φ has no unnatural-parity exchange."""
    amplitudes = shape_at(torch.tensor(minus_t), meson != "phi")[: tier.num_amplitudes]
    return tier.parameters(fix_gauge(amplitudes, tier))


def to_frame(columns: Columns) -> pd.DataFrame:
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})


def generate(
    output: str | Path,
    *,
    tier: TierName = "unpolarized",
    meson: MesonName = "phi",
    events: int = 40_000,
    mc_factor: float = 20,
    seed: int = 0,
    progress: bool = True,
) -> Path:
    """Write data (CSV), MC (Parquet), `truth.csv` and `analysis.toml`, and return the last path.

    Args:
        events: the expected number of accepted events, over all runs and four bins of |t|.
        mc_factor: the number of accepted MC rows for each of those events.
    """
    check_size(events, mc_factor)
    chosen = get_tier(tier)
    runs, cells = clas12_runs(chosen), [(-high, -low) for low, high in pairwise(_MINUS_T_EDGES)]
    truths = [example_theta(chosen, meson, -sum(cell) / 2) for cell in cells]
    settings = [f'meson = "{meson}"', "", "[bins]", f"minus_t = {list(_MINUS_T_EDGES)}"]
    epsilons: list[list[Tensor]] = [[] for _ in cells]
    with seeded(seed), claimed(output, PSEUDO_DATA), staged(output) as scratch:
        luminosity, efficiency = _luminosity_for(events, runs, chosen, truths)
        num_generated = math.ceil(mc_factor * events / (len(runs) * len(cells) * efficiency))
        for run in tqdm(runs, "Generating", unit="run", disable=not progress, delay=0.5):
            generators = [
                LabGenerator.of_angles(run, chosen.amplitudes(theta), t=cell)
                for theta, cell in zip(truths, cells, strict=True)
            ]
            data = [generator.data(luminosity) for generator in generators]
            for seen, columns in zip(epsilons, data, strict=True):
                seen.append(columns["epsilon"])
            mc = [generator.monte_carlo(num_generated) for generator in generators]
            name = file_name(run, chosen)
            pd.concat(map(to_frame, data)).to_csv(scratch / f"data_{name}.csv", index=False)
            pd.concat(map(to_frame, mc)).to_parquet(scratch / f"mc_{name}.parquet", index=False)
            settings += run_table(run, f"data_{name}.csv", f"mc_{name}.parquet", luminosity)
        truth = pd.concat(
            quantities(theta[None], float(torch.cat(seen).mean()), Conventions(chosen, True))
            for theta, seen in zip(truths, epsilons, strict=True)
        )
        write_settings(scratch, settings, truth)
    return Path(output) / "analysis.toml"


def check_size(events: int, mc_factor: float) -> None:
    if not (events > 0 and mc_factor > 0 and events * (1 + mc_factor) <= _MOST_ROWS):
        raise InputError(
            "The number of events and the MC factor must be positive, and give at most "
            f"{_MOST_ROWS:,} rows."
        )


def file_name(run: Run, tier: Tier) -> str:
    return f"{run.beam_energy}".replace(".", "p") + f"_{run.target}" * tier.has_flip


def write_settings(scratch: Path, lines: list[str], truth: pd.DataFrame) -> None:
    long = truth.assign(bin=range(len(truth))).melt("bin", var_name="quantity")
    long.sort_values("bin", kind="stable").to_csv(scratch / "truth.csv", index=False)
    (scratch / "analysis.toml").write_text("\n".join(lines) + "\n", "utf-8")


def _luminosity_for(
    events: int, runs: list[Run], tier: Tier, truths: list[Tensor]
) -> tuple[float, float]:
    """The luminosity per run that gives this many events, and the mean acceptance."""
    c = bilinears(tier.amplitudes(torch.stack(truths).double()), tier).sum(0)
    yields = torch.stack(
        [
            Response.from_monte_carlo(LabGenerator.of_angles(r).quadrature(4096), r, tier).yields
            for r in runs
        ]
    )
    return float(f"{events / (yields @ c).sum():.4g}"), float(yields[:, 0].mean())


def run_table(run: Run, data: str, mc: str, luminosity: float) -> list[str]:
    lines = [
        "",
        "[[run]]",
        f'data = "{data}"',
        f'mc = "{mc}"',
        f"beam_energy = {run.beam_energy}",
        f"beam_polarization = {run.beam_polarization}",
        f"luminosity = {luminosity}",
    ]
    if run.target != "unpolarized":
        lines += [f'target = "{run.target}"', f"target_polarization = {run.target_polarization}"]
    return lines
