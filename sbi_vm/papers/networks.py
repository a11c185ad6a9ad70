"""The amplitude paper's studies of its networks, on ours without any correction."""

from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from sbi_vm.amplitudes.labels import label
from sbi_vm.amplitudes.network.model import AmplitudeModel
from sbi_vm.ddpm import DDPM
from sbi_vm.diagnostics.calibration import Calibration
from sbi_vm.diagnostics.comparison import compare
from sbi_vm.diagnostics.ensemble import train_ensemble
from sbi_vm.io.report import Section
from sbi_vm.papers.experiments import Point, experiment, grid, likelihood_of, luminosity_for, rms
from sbi_vm.papers.study import Effort, Findings, Headline
from sbi_vm.plots.studies import by_quantity_figure, points_figure
from sbi_vm.priors import AmplitudePrior
from sbi_vm.seeding import new_seed
from sbi_vm.simulators.vector_meson.amplitudes import TIERS, Tier
from sbi_vm.simulators.vector_meson.detectors import ToyDetector
from sbi_vm.simulators.vector_meson.family import DetectorKind, random_detector
from sbi_vm.simulators.vector_meson.models import phi_like
from sbi_vm.simulators.vector_meson.observables import cross_sections
from sbi_vm.tasks import load_task

__all__ = ["calibration", "recipes", "transfer", "uncertainty_budget"]

_DRAWS = 400  # as in the paper
_HELD_OUT: tuple[DetectorKind, ...] = ("smooth", "six-sector", "held-out stress")
_PAPER_CALIBRATION = {
    "unpolarized": "0.72, 0.96, 1.21",
    "longitudinal": "0.85, 0.99, 0.73",
    "full": "0.76, 0.96, 0.90",
}


def _network_draws(settings: dict[str, Any]) -> Tensor:
    likelihood = likelihood_of(settings)
    return AmplitudeModel.shipped(likelihood.tier.name).propose(likelihood).sample(_DRAWS)


def _through(kind: DetectorKind, quick: bool) -> dict[str, Any]:
    centre, rows = Point(TIERS["unpolarized"], phi_like, detector=random_detector(kind)), []
    for point in grid(centre, quick, [centre.Q2]):
        theta = torch.cat([point.theta[None], _network_draws(point.experiment())])
        sigma_L = cross_sections(point.tier.amplitudes(theta))[1]
        rows.append([sigma_L[0], sigma_L[1:].mean() - sigma_L[0], sigma_L[1:].std()])
    truth, error, sd = torch.tensor(rows).T
    return {
        "kind": kind,
        "distance": AmplitudeModel.shipped("unpolarized").distance(centre.detector),
        "closure": 100 * rms(error) / float(truth.mean()),
        "pull_rms": rms(error / sd),
    }


def transfer(effort: Effort) -> Findings:
    """σ_L through 70 new detectors, against their distance from the training family."""
    tasks = [(_HELD_OUT[index % 3], effort.quick) for index in range(effort.size(70, 3))]
    table = pd.DataFrame(effort.each(_through, tasks))
    median, high = table["closure"].quantile([0.5, 0.9])
    kinds = table.groupby("kind")["closure"].mean()
    six, stress = (kinds[kind] / kinds["smooth"] for kind in _HELD_OUT[1:])
    headlines = [
        Headline(
            "σ_L closure: median, 90th percentile", "10.4%, 18.6%", f"{median:.1f}%, {high:.1f}%"
        ),
        Headline("six-sector and stress over smooth", "2.0, 4.2", f"{six:.1f}, {stress:.1f}"),
        Headline("pull RMS of σ_L", "", f"{rms(table['pull_rms']):.2f}"),
    ]
    labels = {"closure": r"RMS error of $\sigma_L$ (% of its mean)", "pull_rms": "pull RMS"}
    figure = points_figure(table, "distance", "distance from the family", labels, "kind")
    return Findings(headlines, [Section("Held-out detectors (Fig. 22)", figure=figure)], table)


def _one_truth(tier: Tier) -> tuple[Tensor, Tensor]:
    theta, luminosity = AmplitudePrior(tier.name).sample(), luminosity_for(tier, 7500)
    return theta, _network_draws(experiment(tier, theta, luminosity, 10, ToyDetector())).float()


def calibration(effort: Effort) -> Findings:
    """SBC of each shipped network, on generated events."""
    headlines, sections, tables = [], [], {}
    for name, paper in list(_PAPER_CALIBRATION.items())[: effort.size(3, 1)]:
        pairs = effort.each(_one_truth, [(TIERS[name],)] * effort.size(500, 20))
        truths, draws = zip(*pairs, strict=True)
        names = list(TIERS[name].parameter_names)
        result = Calibration(torch.stack(truths), torch.stack(draws, 1), names)
        values = result.coverage(0.7), result.coverage(0.95), result.pulls.std(0)
        ours = ", ".join(f"{value.mean():.2f}" for value in values)
        headlines.append(Headline(f"{name}: 70% and 95% coverage, pull width", paper, ours))
        figure = result.sections()[0].figure
        sections.append(Section(f"{name} (Fig. 9)", result.verdict, result.checks, figure))
        tables[name] = result.summary
    return Findings(headlines, sections, pd.concat(tables, names=["tier"]).reset_index(0))


def _budget(tier: str, simulations: int, effort: Effort) -> pd.DataFrame:
    """Each parameter's variances over its statistical one, as the mean of some observations."""
    task, trainer = load_task(tier), partial(DDPM, show_progress_bars=bool(effort.label))
    ensemble = train_ensemble(
        task.prior,
        task.simulator,
        simulations,
        trainer=trainer,
        seed=new_seed(),
        max_num_epochs=effort.size(15, 1),
    )
    observed = task.simulator(task.prior.sample((effort.size(20, 2),)))
    # These networks can have seen nothing like the rarest truths.
    scalers = [posterior.posterior_estimator.x_scaler for posterior in ensemble.posteriors]
    familiar = [x for x in observed if not any(scaler.outside(x).any() for scaler in scalers)]
    budgets = pd.concat(ensemble.variance_budget(x, 1000) for x in familiar)
    shares = budgets.div(budgets["statistical"], axis=0).drop(columns="statistical")
    return shares.groupby(level=0, sort=False).mean()


def uncertainty_budget(effort: Effort) -> Findings:
    """Ensembles of `DDPM` on the paper's moments: two initializations on each of two samples."""
    sizes = effort.size((10_000, 40_000, 160_000), (1000,))
    cases = [("unpolarized", size) for size in sizes]
    cases += effort.size([("longitudinal", 40_000), ("full", 40_000)], [])
    budgets = {case: _budget(*case, effort) for case in cases}
    y_label = "sd over the statistical sd"
    sections = [
        Section(
            f"{tier}, {size:,} simulations (Fig. 19)",
            figure=by_quantity_figure(budgets[tier, size] ** 0.5, y_label, label),
        )
        for tier, size in cases[len(sizes) - 1 :]
    ]
    table = pd.concat(budgets, names=["tier", "simulations", "parameter"])
    trend = table.loc["unpolarized"].groupby("simulations").median() ** 0.5
    long = trend.reset_index().melt("simulations", var_name="source")
    figure = points_figure(long, "simulations", "simulations", {"value": y_label}, "source", True)
    sections.append(Section("Against the training size (Fig. 20)", figure=figure))
    largest = budgets["unpolarized", sizes[-1]]
    share = (largest["training_sample"] / largest["model"]).median()
    ours = ", ".join(f"{ratio:.2f} at {size:,}" for size, ratio in trend["model"].items())
    headlines = [
        Headline("model sd over statistical sd", "about 1 at 480,000", ours),
        Headline("the training sample's share of the model variance", "0.06", f"{share:.2f}"),
    ]
    return Findings(headlines, sections, table.reset_index())


def recipes(effort: Effort) -> Findings:
    """The paper's Table 4 beside our defaults, with the same simulations and the same time."""
    task, seconds = load_task("unpolarized"), effort.size(120, 1)
    presets = {"Table 4": "paper", "ours": "default"}
    result = compare(
        task.prior,
        task.simulator,
        {name: partial(DDPM, config=c, show_progress_bars=False) for name, c in presets.items()},
        exact=task.exact,
        num_simulations=effort.size(480_000, 2000),
        num_observations=effort.size(10, 1),
        num_truths=effort.size(200, 5),
        max_seconds=seconds,
        seed=new_seed(),
        progress=bool(effort.label),
    )
    headlines = [
        Headline(
            f"{name}, {seconds} s: width over exact, shift, 68% coverage",
            "",
            f"{row['width']:.2f}, {row['shift']:.2f}σ, {row['coverage']:.2f}",
        )
        for name, row in result.table.iterrows()
    ]
    table = result.table.reset_index()
    return Findings(headlines, [Section("Scores", figure=result.figure(), table=table)], table)
