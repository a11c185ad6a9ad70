"""Learning a detector from generated and reconstructed momenta, and validating it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from tqdm.auto import trange

from sbi_vm.ddpm.soap import SOAP
from sbi_vm.errors import InputError, listed, suggestion
from sbi_vm.io.folders import staged
from sbi_vm.io.products import SURROGATE
from sbi_vm.io.report import Check, Section, write_report
from sbi_vm.io.tables import Request, Source, Table, whole_table
from sbi_vm.plots.surrogate import acceptance_figure, residual_figure
from sbi_vm.pseudodata.surrogate import DetectorSurrogate, residuals
from sbi_vm.seeding import seeded
from sbi_vm.simulators.vector_meson.lab_detector import MOMENTA, PARTICLES, to_polar

__all__ = ["TrainedSurrogate", "train_surrogate"]

_VARIABLES = [f"{particle} {variable}" for variable in ("p", "θ", "φ") for particle in PARTICLES]
_COLUMNS = [name + end for end in ("", "_true") for name in MOMENTA]
_FEWEST_ACCEPTED, _MOST_HELD_OUT, _MOST_ROWS = 2000, 200_000, 200_000_000
_BATCH, _RATE, _CELLS = 512, 4e-3, 12
_ACCEPTANCE_TOLERANCE, _WIDTH_TOLERANCE = 0.03, 0.1


@dataclass(frozen=True)
class TrainedSurrogate:
    """`acceptance` and `residuals` set the `detector` beside events that it was not trained on."""

    detector: DetectorSurrogate
    acceptance: pd.DataFrame
    residuals: dict[str, pd.DataFrame]
    unused: Sequence[str] = ()

    @property
    def checks(self) -> list[Check]:
        table = self.acceptance
        difference, noise = (
            (table["surrogate"] - table["sample"]).abs().mean(),
            table["error"].mean(),
        )
        difference, noise = difference / table["sample"].mean(), noise / table["sample"].mean()
        sample, surrogate = (
            part.quantile(0.84) - part.quantile(0.16) for part in self.residuals.values()
        )
        worst = float((surrogate / sample - 1)[sample > 0].abs().max())
        return [
            Check(
                "Acceptance",
                bool(difference < _ACCEPTANCE_TOLERANCE + noise),
                f"Projections differ by {difference:.1%} on average; their error is {noise:.1%}.",
            ),
            Check(
                "Resolution", not worst > _WIDTH_TOLERANCE, f"The widths agree within {worst:.1%}."
            ),
        ]

    @property
    def notes(self) -> list[str]:
        return [f"These columns were not used: {listed(self.unused)}."] * bool(self.unused)

    def save(self, folder: str | Path) -> None:
        """Write `surrogate.safetensors` and `surrogate.html`."""
        text = "On held-out events. The last panel is the classifier's reliability curve."
        figure = acceptance_figure(self.acceptance)
        sections = [
            Section("Acceptance", text, self.checks[:1], figure, notes=self.notes),
            Section("Residuals", "", self.checks[1:], residual_figure(self.residuals)),
        ]
        with staged(folder, SURROGATE) as scratch:
            self.detector.write(scratch)
            write_report(scratch / "surrogate.html", "Detector surrogate", sections)


def train_surrogate(
    sample: Source,
    *,
    columns: Mapping[str, str] | None = None,
    steps: int = 4000,
    seed: int = 0,
    progress: bool = True,
) -> TrainedSurrogate:
    """Train on one row for each generated event of one run configuration.

    Args:
        sample: `electron_px_true` and the other generated momenta in GeV, with `electron_px` and
            the others where the event was reconstructed, and NaN where it was not.
        columns: your own column names, mapped to those.
        steps: for each of the two networks.
    """
    table = _read(sample, columns or {})
    true = to_polar({name: torch.tensor(table.finite(f"{name}_true")).float() for name in MOMENTA})
    seen = to_polar({name: torch.tensor(table.numbers(name)).float() for name in MOMENTA})
    accepted, shifts = seen.isfinite().all(0).all(0), residuals(true, seen)
    if steps < 1 or accepted.all() or accepted.sum() < _FEWEST_ACCEPTED:
        raise InputError(
            f"{table.label}: {int(accepted.sum())} of {len(table)} events are reconstructed. Give "
            f"at least {_FEWEST_ACCEPTED}, with the lost events too, whose reconstructed momenta "
            "are NaN; and at least one step."
        )
    if (shifts[accepted, : len(PARTICLES)] > 10).any(1).float().mean() > 0.01:
        raise InputError(
            f"{table.label}: many reconstructed momenta are over ten times the generated ones. "
            "Give both in GeV, and replace placeholders by NaN."
        )
    with seeded(seed):
        detector, features = DetectorSurrogate(), DetectorSurrogate.features(true)
        order = torch.randperm(len(table))
        size = min(len(table) // 8, _MOST_HELD_OUT)
        held, spare, rows = order.tensor_split([size, 2 * size])
        detector.feature_scaler.fit(features[rows])
        detector.residual_scaler.fit(shifts[accepted])

        def classification(batch: Tensor) -> Tensor:
            logit = detector.logit(features[batch])
            return nn.functional.binary_cross_entropy_with_logits(logit, accepted[batch].float())

        def surprise(batch: Tensor) -> Tensor:
            scaled = detector.residual_scaler(shifts[batch])
            return -detector.density(features[batch]).log_prob(scaled).mean()

        _optimize(
            detector.classifier, classification, rows, steps, "Acceptance" if progress else None
        )
        _optimize(
            detector.mixture,
            surprise,
            rows[accepted[rows]],
            steps,
            "Residuals" if progress else None,
        )
        with torch.no_grad():
            _recalibrate(detector, features[spare], accepted[spare])
            probability, kept = detector.logit(features[held]).sigmoid(), held[accepted[held]]
            scaler = detector.residual_scaler
            drawn = detector.density(features[kept]).sample() * scaler.scale + scaler.centre
    pairs = {"sample": shifts[kept], "surrogate": drawn}
    return TrainedSurrogate(
        detector,
        _projections(true[..., held].flatten(0, 1), accepted[held], probability),
        {name: pd.DataFrame(values.numpy(), columns=_VARIABLES) for name, values in pairs.items()},
        table.unused(_COLUMNS),
    )


def _read(sample: Source, columns: Mapping[str, str]) -> Table:
    for ours in set(columns.values()) - set(_COLUMNS):
        raise InputError(f"columns: '{ours}' is none of our names. {suggestion(ours, _COLUMNS)}")
    table = whole_table(sample, Request(_COLUMNS, mapping=columns, known_only=True), _MOST_ROWS)
    for theirs in columns.keys() - table.mapped:
        raise InputError(
            f"{table.label}: 'columns' maps '{theirs}', which it does not have. "
            + suggestion(theirs, table.names)
        )
    return table


def _optimize(
    network: nn.Module,
    loss: Callable[[Tensor], Tensor],
    rows: Tensor,
    steps: int,
    label: str | None,
) -> None:
    # Few passes over a small sample, which would otherwise be learned by heart.
    steps = min(steps, 6 * len(rows) // _BATCH + 1)
    optimizer = SOAP(network.parameters(), _RATE, weight_decay=0.1)
    for step in trange(steps, desc=label, disable=not label, delay=0.5):
        optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / 20, 1 - step / steps)
        optimizer.zero_grad()
        loss(rows[torch.randint(len(rows), (_BATCH,))]).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()


def _recalibrate(detector: DetectorSurrogate, features: Tensor, accepted: Tensor) -> None:
    """Platt's scaling, on events that the classifier has not seen: it ends up too confident."""
    line = LogisticRegression().fit(detector.logit(features)[:, None].numpy(), accepted.numpy())
    weight, bias = detector.classifier[-1].parameters()
    weight.mul_(float(line.coef_[0, 0]))
    bias.mul_(float(line.coef_[0, 0])).add_(float(line.intercept_[0]))


def _projections(variables: Tensor, accepted: Tensor, probability: Tensor) -> pd.DataFrame:
    parts = {}
    for name, values in zip([*_VARIABLES, "predicted"], [*variables, probability], strict=True):
        frame = pd.DataFrame({"x": values, "sample": accepted.float(), "surrogate": probability})
        cells = 3 * _CELLS if "φ" in name else _CELLS
        groups = frame.groupby(pd.qcut(frame["x"], cells, duplicates="drop"), observed=True)
        parts[name] = groups.mean().assign(error=np.nan_to_num(groups["sample"].sem()))
    return pd.concat(parts, names=["variable"]).reset_index(0).reset_index(drop=True)
