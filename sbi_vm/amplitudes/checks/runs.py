"""The runs against each other: their angular distributions, and the Rosenbluth line."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_vm.amplitudes.checks.hypotheses import Chi2
from sbi_vm.amplitudes.likelihood.joint import Marginal
from sbi_vm.io.report import Check
from sbi_vm.simulators.vector_meson.observables import cross_section_weights
from sbi_vm.simulators.vector_meson.response import reversal_classes, whitener

__all__ = ["Contrasts", "Rosenbluth", "contrasts", "rosenbluth", "runs_agree"]

# By run, and by the reversal class of the terms that differ from the other runs'.
type Contrasts = dict[tuple[int, int], Chi2]

_CAUSES = (
    "its angular distribution. Check its MC, background, beam energy and angular conventions",
    "the terms that follow the helicity. Check the sign of its helicity, and its beam polarization",
    "the terms that follow the target's spin. Check its sign, and the target's polarization",
    "the terms that follow both helicity and spin. Check their signs, and both polarizations",
)
_FEWEST_EVENTS = 100  # in a run and bin, for its sums to be Gaussian
_MIN_PROBABILITY = 1e-3
_MIN_EPSILON_RANGE = 0.02


def contrasts(marginal: Marginal, c: Tensor) -> Contrasts:
    """Score tests, near the bilinears c, that one run has bilinears of its own in one class."""
    likelihood, size = marginal.likelihood, len(c)
    y, precisions, scores = likelihood.deviation(c[:, None]), {}, {}
    for run in marginal.sums.runs:
        view = run.view
        if view.observed[-1].clamp(min=0) ** 2 >= _FEWEST_EVENTS * view.covariance[-1, -1]:
            white = whitener(view.covariance[:size, :size])
            design = white @ marginal.sums.problem.jacobian[view.rows][:size, :size]
            # Yields are the business of the goodness of fit.
            along = torch.nn.functional.normalize(design @ c, dim=0)
            design = design - torch.outer(along, along @ design)
            precisions[run.number] = design.T @ design
            scores[run.number] = design.T @ white @ marginal.residuals(view.rows, y)[:size, 0]
    if len(scores) < 2:
        return {}
    common = torch.linalg.inv(sum(precisions.values(), 0.1 * torch.eye(size)))
    found, classes = {}, reversal_classes(likelihood.tier)
    for number, precision in precisions.items():
        score = scores[number] - precision @ common @ sum(scores.values())
        variance = precision - precision @ common @ precision
        for reversal in classes.unique().tolist():
            chosen = classes == reversal
            values, axes = torch.linalg.eigh(variance[chosen][:, chosen])
            if (kept := values > max(1.0, 0.02 * float(values[-1]))).any():
                chi2 = ((score[chosen] @ axes).square() / values)[kept].sum()
                found[number, reversal] = Chi2(float(chi2), int(kept.sum()))
    return found


def runs_agree(by_bin: Iterable[Contrasts]) -> Check | None:
    """Over all bins together, since a fault of a run is in all of them."""
    parts = defaultdict(list)
    for found in by_bin:
        for key, test in found.items():
            parts[key].append((test.chi2, test.degrees_of_freedom))
    if not parts:
        return None
    tests = {key: Chi2(*map(sum, zip(*pairs, strict=True))) for key, pairs in parts.items()}
    (odd, reversal), worst = max(
        tests.items(), key=lambda item: item[1].chi2 ** 0.5 - item[1].degrees_of_freedom ** 0.5
    )
    if min(test.p_value for test in tests.values()) * len(tests) >= _MIN_PROBABILITY:
        return Check("Agreement of the runs", True, "No run's angles differ from the others'.")
    runs = sorted({number for number, _ in tests})
    who = (
        f"Run {odd} differs from the others"
        if len(runs) > 2
        else "One of runs {} and {} is off".format(*runs)
    )
    return Check("Agreement of the runs", False, f"{who}, with {worst}, in {_CAUSES[reversal]}.")


@dataclass(frozen=True)
class Rosenbluth:
    """Each run's σ_T + εσ_L from its yield, and the straight line through them.

    Only the acceptance comes from the amplitude fit.
    """

    points: pd.DataFrame
    line: pd.DataFrame


def rosenbluth(marginal: Marginal, c: Tensor) -> Rosenbluth | None:
    """None without luminosities, or without two beam energies that differ in ε."""
    sums, likelihood, rows = marginal.sums, marginal.likelihood, []
    y = likelihood.deviation(c[:, None])
    pulls = marginal.at(y)[:, 0] - sums.problem.mean
    runs = [run for run in sums.runs if sums.absolute and run.view.observed[-1] > 0]
    for run in runs:
        count, (column, error) = float(run.view.observed[-1]), run.luminosity or (0, 0.0)
        fitted = count - float(marginal.residuals(run.view.rows, y)[-1])
        total = float(cross_section_weights(run.epsilon, likelihood.tier) @ c) * likelihood.scale**2
        value = total * count / fitted * math.exp(error * pulls[column])
        relative = math.hypot(run.view.covariance[-1, -1] ** 0.5 / count, error)
        rows.append((run.number, run.epsilon, value, value * relative))
    points = pd.DataFrame(rows, columns=["run", "epsilon", "value", "error"])
    # Runs of one energy differ in ε only by their kinematics, where the cross section differs too.
    by_energy = points["epsilon"].groupby(np.array([run.beam_energy for run in runs])).mean()
    if not rows or np.ptp(by_energy) < _MIN_EPSILON_RANGE:
        return None
    (sigma_L, sigma_T), covariance = np.polyfit(
        points["epsilon"], points["value"], 1, w=1 / points["error"], cov="unscaled"
    )
    slope = np.array([1, -sigma_L / sigma_T]) / sigma_T
    variances = [covariance[1, 1], covariance[0, 0], slope @ covariance @ slope]
    line = {"value": [sigma_T, sigma_L, sigma_L / sigma_T], "error": np.sqrt(variances)}
    return Rosenbluth(points, pd.DataFrame(line, ["sigma_T", "sigma_L", "R"]))
