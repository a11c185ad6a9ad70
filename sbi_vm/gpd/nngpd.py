"""NNGPD: a Bayesian network each for H⁺ and H⁻, trained on their integrals."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import pandas as pd
import torch
from torch import Tensor, nn
from tqdm.auto import trange

from sbi_vm.gpd.batches import NETWORK_RULE, PointBatches, network_flavour
from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.posterior import EnsembleOfGPDs
from sbi_vm.seeding import seeded
from sbi_vm.simulators.gpd.operators import GPD, Kind, Rule

__all__ = ["NNGPDSettings", "fit_nngpd", "uncertainty_split"]

_LOOKAHEAD_STEPS, _LOOKAHEAD_SHARE = 5, 0.5
_STEPS_PER_EPOCH = 25
# The paper sums most terms over its batch. Here they are means, so the others are divided too.
_PAPER_BATCH = 256


def _paper_weights() -> dict[str, float]:
    """The paper's, except that it sets M1 to zero, which drops the form-factor sum rule."""
    plus = {"Re": 0.1, "Im": 0.1, "M2": 10, "M4": 10, "M6": 10, "symmetry": 10, "endpoint+": 10}
    minus = {
        "M1": 10,
        "M3": 60,
        "M5": 30,
        "M7": 500,
        "endpoint-": 1,
        "smoothness": 5,
        "diversity": 5,
    }
    return {**plus, **minus, "forward": 1, "KL": 0.001}


@dataclass(frozen=True)
class NNGPDSettings:
    """As in the paper, the losses are squared differences that ignore the data's errors."""

    width: int = 100
    depth: int = 3
    dropout: float = 0.1
    weights: dict[str, float] = field(default_factory=_paper_weights)
    steps: int = 2000
    batch_points: int = 256
    learning_rate: float = 1e-2
    draws: int = 50
    rule: Rule = NETWORK_RULE


class _BayesianNetwork(nn.Module):
    """Independent Gaussians for all weights and biases, with layer norm, SiLU and dropout."""

    def __init__(self, settings: NNGPDSettings) -> None:
        super().__init__()
        self._layers = list(pairwise([4, *[settings.width] * settings.depth, 1]))
        self._sizes = [(inputs + 1) * outputs for inputs, outputs in self._layers]
        bounds = [torch.full(((i + 1) * o,), i**-0.5) for i, o in self._layers]
        self.mean = nn.Parameter(torch.cat(bounds) * (2 * torch.rand(sum(self._sizes)) - 1))
        self.log_sd = nn.Parameter(torch.full_like(self.mean, -5.0))
        self.norms = nn.ModuleList(nn.LayerNorm(settings.width) for _ in range(settings.depth))
        self._dropout = settings.dropout

    def draw(self) -> Tensor:
        return self.mean + self.log_sd.exp() * torch.randn_like(self.mean)

    def divergence(self) -> Tensor:
        """From the standard normal prior."""
        return ((self.mean.square() + (2 * self.log_sd).exp() - 1) / 2 - self.log_sd).sum()

    def forward(self, inputs: Tensor, weights: Tensor) -> Tensor:
        hidden = inputs
        for index, layer in enumerate(weights.split(self._sizes)):
            matrix = layer.view(self._layers[index][1], -1)
            hidden = nn.functional.linear(hidden, matrix[:, 1:], matrix[:, 0])
            if index < len(self.norms):
                hidden = nn.functional.silu(self.norms[index](hidden))
                # One mask for all x at a point: separate ones would put noise into the pole.
                mask = torch.ones_like(hidden[..., :1, :])
                hidden = hidden * nn.functional.dropout(mask, self._dropout, self.training)
        return hidden[..., 0]


def _term_name(kind: int) -> str:
    return {Kind.REAL: "Re", Kind.IMAGINARY: "Im", Kind.VALUE: "forward"}.get(kind, f"M{kind}")  # type: ignore[call-overload]


def _losses(
    network: _BayesianNetwork, batches: PointBatches, data: GPDData, plus: bool, count: int
) -> Iterator[tuple[str, Tensor]]:
    def with_weights(weights: Tensor) -> GPD:
        return lambda *point: network(batches.inputs(*point), weights)

    gpd, points = with_weights(network.draw()), batches.choose(count)
    rows, predictions = batches.predict(gpd, points)
    squares, kinds = (predictions - data.values[rows].float()).square(), data.functionals.kind[rows]
    for kind in kinds.unique().tolist():
        yield _term_name(kind), squares[kinds == kind].mean()
    at = batches.at(points[:32])
    grid = torch.linspace(0, 1, 2 if plus else 33)
    curves = gpd(grid, *at)
    yield f"endpoint{'+' if plus else '-'}", curves[:, -1].square().mean()
    if plus:
        yield "symmetry", curves[:, 0].square().mean()
    else:
        yield "smoothness", curves.diff().square().mean()
        # Without dropout, whose noise would pass for diversity and is absent from the draws.
        network.eval()
        others = torch.stack([with_weights(network.draw())(grid[::4], *at) for _ in range(4)])
        network.train()
        yield "diversity", -(others.var(0) + 1e-8).log().mean() / _PAPER_BATCH
    yield "KL", network.divergence() / _PAPER_BATCH


def _train(
    data: GPDData, channel: Channel, settings: NNGPDSettings, progress: bool
) -> tuple[GPD, pd.DataFrame]:
    batches, network = PointBatches(data, settings.rule), _BayesianNetwork(settings)
    optimizer = torch.optim.AdamW(network.parameters(), settings.learning_rate, fused=True)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=5, threshold_mode="abs"
    )
    slow = [parameter.detach().clone() for parameter in network.parameters()]
    history: list[dict[str, float]] = []
    for step in trange(
        1, settings.steps + 1, desc=f"NNGPD {channel}", disable=not progress, delay=1
    ):
        terms = dict(_losses(network, batches, data, channel.plus, settings.batch_points))
        total = torch.stack([settings.weights[name] * term for name, term in terms.items()]).sum()
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        history.append(
            {name: float(term.detach()) for name, term in {"total": total, **terms}.items()}
        )
        if step % _LOOKAHEAD_STEPS == 0:
            with torch.no_grad():
                for anchor, parameter in zip(slow, network.parameters(), strict=True):
                    parameter.copy_(anchor.lerp_(parameter, _LOOKAHEAD_SHARE))
        if step % _STEPS_PER_EPOCH == 0:
            scheduler.step(math.fsum(row["total"] for row in history[-_STEPS_PER_EPOCH:]))

    draws = [network.eval().draw().detach() for _ in range(settings.draws)]

    def members(*point: Tensor) -> Tensor:
        inputs = batches.inputs(*point)
        return torch.stack([network(inputs, weights) for weights in draws])

    return members, pd.DataFrame(history)


def fit_nngpd(
    data: GPDData, settings: NNGPDSettings | None = None, progress: bool = True
) -> EnsembleOfGPDs:
    """Fit H⁺ to CFFs and even moments, and H⁻ to odd moments, as far as there are any."""
    flavour = network_flavour(data, "nngpd")
    channels = [channel for channel in data.by_channel() if channel[:2] == ("H", flavour)]
    fits = {c: _train(data.only([c]), c, settings or NNGPDSettings(), progress) for c in channels}
    return EnsembleOfGPDs(
        {channel: fit[0] for channel, fit in fits.items()},
        {str(channel): fit[1] for channel, fit in fits.items()},
    )


def uncertainty_split(
    data: GPDData,
    points: pd.DataFrame,
    settings: NNGPDSettings | None = None,
    repeats: int = 4,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Bands with `epistemic_sd`, the network's own spread, and `data_sd`, the RMS shift of its mean
    when noise is added to the data and it is trained again from the same start."""

    def bands(values: Tensor) -> pd.DataFrame:
        with seeded(seed):
            return fit_nngpd(data.with_values(values), settings, progress).bands(points)

    with seeded(seed, 1):
        noisy = data.draw_replicas(repeats)
    central = bands(data.values)
    shifts = pd.concat([bands(values)["mean"] - central["mean"] for values in noisy], axis=1)
    data_sd = (shifts**2).mean(axis=1) ** 0.5
    return central.assign(
        epistemic_sd=central["sd"], data_sd=data_sd, sd=(central["sd"] ** 2 + data_sd**2) ** 0.5
    )
