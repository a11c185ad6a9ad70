"""A tour of the package: train a network, check it on pseudo-data, then fit real data."""

from dataclasses import asdict, replace
from importlib.resources import as_file, files
from pathlib import Path

import pandas as pd
from torch import Tensor

from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.fit import fit
from sbi_vm.amplitudes.labels import label
from sbi_vm.amplitudes.output.report import CORNER_QUANTITIES
from sbi_vm.amplitudes.quantities import quantities
from sbi_vm.amplitudes.result import Result
from sbi_vm.amplitudes.sdme import fit_sdme
from sbi_vm.ddpm import DDPM
from sbi_vm.errors import MOST_SIMULATIONS, require_within
from sbi_vm.io.folders import claimed
from sbi_vm.io.products import FIT, MODEL
from sbi_vm.io.report import Check, Section
from sbi_vm.plots.panels import corner_plot
from sbi_vm.priors import AmplitudePrior
from sbi_vm.pseudodata.angle_files import example_theta, to_frame
from sbi_vm.seeding import seeded
from sbi_vm.simulators import VectorMesonSimulator
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator

__all__ = ["demo"]


def demo(
    output: str | Path = "demo", *, simulations: int = 200_000, seed: int = 0, progress: bool = True
) -> tuple[Result, Result]:
    """Write the pseudo-data's results and model to `output`, and COMPASS's to `output/compass`."""
    require_within("simulations", simulations, 100, MOST_SIMULATIONS)
    output, result = Path(output), replace(FIT, command="demo")
    with (
        claimed(output, result),
        claimed(output / "compass", result),
        claimed(output / "model", replace(MODEL, command="demo")),
    ):
        return _tour(output, simulations, seed, progress)


def _tour(output: Path, simulations: int, seed: int, progress: bool) -> tuple[Result, Result]:
    prior, simulator = AmplitudePrior(), VectorMesonSimulator()
    with seeded(seed):
        theta = prior.sample((simulations,))
        inference = DDPM(prior, show_progress_bars=progress)
        inference.append_simulations(theta, simulator(theta)).train(max_num_epochs=10)
        posterior = inference.build_posterior()
        posterior.save(output / "model")

        truth = example_theta(prior.tier, "rho0", minus_t=0.75)
        amplitudes = prior.tier.amplitudes(truth)
        generators = [LabGenerator.of_angles(run, amplitudes) for run in simulator.runs]
        data = [g.data(simulator.luminosity) for g in generators]
        draws = posterior.sample((4000,), simulator.summarize(data), show_progress_bars=False)
        runs = [
            {
                **asdict(generator.run),
                "data": to_frame(columns),
                "mc": to_frame(generator.monte_carlo(400_000)),
                "luminosity": simulator.luminosity,
            }
            for generator, columns in zip(generators, data, strict=True)
        ]
    exact = fit({"meson": "rho0", "run": runs}, seed=seed, progress=progress)
    exact.save(output, [_comparison(exact.bins[0], draws, truth)])

    with as_file(files("sbi_vm") / "data/compass_rho0_sdme.csv") as path:
        compass = fit_sdme(pd.read_csv(path), seed=seed, progress=progress)
    compass.save(output / "compass")
    return exact, compass


def _comparison(exact: FittedBin, draws: Tensor, truth: Tensor) -> Section:
    tier = exact.conventions.tier
    network, true = (
        quantities(theta, exact.kinematics["epsilon"], exact.conventions)
        for theta in (draws, truth[None])
    )
    table = pd.DataFrame(
        {
            "truth": true.iloc[0],
            "exact mean": exact.draws.mean(),
            "exact sd": exact.draws.std(),
            "DDPM mean": network.mean(),
            "DDPM sd": network.std(),
        }
    ).loc[list(tier.parameter_names)]
    width = (table["DDPM sd"] / table["exact sd"]).median()
    shift = ((table["DDPM mean"] - table["exact mean"]).abs() / table["exact sd"]).median()
    message = (
        f"In the median, its intervals are {width:.2f} times the exact ones, and its means are "
        f"{shift:.2f}σ away. It reads the paper's plain moments, which hold less than the events."
    )
    samples = {"exact": exact.draws[CORNER_QUANTITIES], "DDPM": network[CORNER_QUANTITIES]}
    return Section(
        "The network beside the exact posterior",
        "Pseudo-data from known amplitudes, through the CLAS12-like detector.",
        [Check("DDPM", bool(0.8 < width < 2 and shift < 1.5), message)],
        corner_plot(samples, label, true[CORNER_QUANTITIES].iloc[0].tolist()),
        table.reset_index(names="quantity"),
    )
