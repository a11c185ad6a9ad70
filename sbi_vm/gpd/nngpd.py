"""NNGPD: a Bayesian network each for H⁺ and H⁻, trained on their integrals."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from tqdm.auto import trange

from sbi_vm.gpd.batches import NETWORK_RULE, PointBatches, network_flavour
from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.forms import NUM_INPUTS, Encoder, FormName, PlainEncoder, ShapeEncoder
from sbi_vm.gpd.posterior import EnsembleOfGPDs
from sbi_vm.seeding import seeded
from sbi_vm.simulators.gpd.operators import GPD, Kind, Rule

__all__ = ["NNGPDSettings", "fit_nngpd", "uncertainty_split"]

_LOOKAHEAD_STEPS, _LOOKAHEAD_SHARE = 5, 0.5
_WARM_UP_STEPS = 50
_LOG_SD = -7.0
# The paper sums most terms over its batch. Here they are means, so the others are divided too.
_PAPER_BATCH = 256
_SHAPE_TERMS = {"symmetry", "endpoint+", "endpoint-", "smoothness", "diversity"}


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
    """The defaults are tuned by closure, and `paper` gives the paper's own.

    Attributes:
        weights: of the terms of the loss, by name. One that is left out is 1 for data, and
            otherwise 0.
        form: "plain" is the paper's, in which the network is the GPD, and "shapes" is that of
            `ShapeEncoder`.
        use_errors: whether residuals are in units of their errors. The paper's are not.
    """

    width: int = 100
    depth: int = 3
    dropout: float = 0.0
    weights: dict[str, float] = field(default_factory=lambda: {"KL": 1e-6})
    steps: int = 4000
    batch_points: int = 16
    learning_rate: float = 4e-3
    draws: int = 50
    rule: Rule = NETWORK_RULE
    form: FormName = "shapes"
    use_errors: bool = True

    @classmethod
    def paper(cls, **changes: Any) -> "NNGPDSettings":
        """Its inputs, dropout, batches and weighted squares."""
        own = cls(
            dropout=0.1,
            weights=_paper_weights(),
            steps=2000,
            batch_points=_PAPER_BATCH,
            learning_rate=1e-2,
            form="plain",
            use_errors=False,
        )
        return replace(own, **changes)


class _BayesianNetwork(nn.Module):
    """Independent Gaussians for all weights and biases, with layer norm, SiLU and dropout."""

    def __init__(self, encoder: Encoder, settings: NNGPDSettings) -> None:
        super().__init__()
        self.encoder = encoder
        sizes = [NUM_INPUTS, *[settings.width] * settings.depth, encoder.outputs]
        self._layers = list(pairwise(sizes))
        self._sizes = [(inputs + 1) * outputs for inputs, outputs in self._layers]
        bounds = [torch.full(((i + 1) * o,), i**-0.5) for i, o in self._layers]
        self.mean = nn.Parameter(torch.cat(bounds) * (2 * torch.rand(sum(self._sizes)) - 1))
        self.log_sd = nn.Parameter(torch.full_like(self.mean, _LOG_SD))
        self.norms = nn.ModuleList(nn.LayerNorm(settings.width) for _ in range(settings.depth))
        self._dropout = settings.dropout

    def draw(self) -> Tensor:
        return self.mean + self.log_sd.exp() * torch.randn_like(self.mean)

    def divergence(self) -> Tensor:
        """From the standard normal prior."""
        return ((self.mean.square() + (2 * self.log_sd).exp() - 1) / 2 - self.log_sd).sum()

    def forward(self, encoded: Tensor, weights: Tensor) -> Tensor:
        hidden = encoded[..., :NUM_INPUTS]
        for index, layer in enumerate(weights.split(self._sizes)):
            matrix = layer.view(self._layers[index][1], -1)
            hidden = nn.functional.linear(hidden, matrix[:, 1:], matrix[:, 0])
            if index < len(self.norms):
                hidden = nn.functional.silu(self.norms[index](hidden))
            if index < len(self.norms) and self.training and self._dropout:
                # One mask for all x at a point: separate ones would put noise into the pole.
                mask = torch.ones_like(hidden[..., :1, :])
                hidden = hidden * nn.functional.dropout(mask, self._dropout)
        return self.encoder.combine(encoded, hidden)


def _term_name(kind: int) -> str:
    return {Kind.REAL: "Re", Kind.IMAGINARY: "Im", Kind.VALUE: "forward"}.get(kind, f"M{kind}")  # type: ignore[call-overload]


def _shape_losses(
    network: _BayesianNetwork, weights: Tensor, at: tuple[Tensor, ...], plus: bool
) -> Iterator[tuple[str, Tensor]]:
    """The paper's terms that hold no data."""
    encoded = network.encoder(torch.linspace(0, 1, 2 if plus else 33), *at)
    curves = network(encoded, weights)
    yield f"endpoint{'+' if plus else '-'}", curves[:, -1].square().mean()
    if plus:
        yield "symmetry", curves[:, 0].square().mean()
    else:
        yield "smoothness", curves.diff().square().mean()
        # Without dropout, whose noise would pass for diversity and is absent from the draws.
        network.eval()
        others = torch.stack([network(encoded[:, ::4], network.draw()) for _ in range(4)])
        network.train()
        yield "diversity", -(others.var(0) + 1e-8).log().mean() / _PAPER_BATCH


def _train(
    data: GPDData, channel: Channel, settings: NNGPDSettings, progress: bool
) -> tuple[GPD, pd.DataFrame]:
    kinematics, plain = data.functionals.points[0], settings.form == "plain"
    encoder = PlainEncoder(kinematics) if plain else ShapeEncoder(kinematics, channel.plus)
    batches, network = (
        PointBatches(data, settings.rule, encoder),
        _BayesianNetwork(encoder, settings),
    )
    size = data.typical_size() if settings.use_errors else 1.0
    units = (data.noise.errors if settings.use_errors else torch.ones(len(data))).float()
    values = data.values.float()

    def losses() -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The terms of the data, and the others."""
        weights, points = network.draw(), batches.choose(settings.batch_points)
        rows, predictions = batches.predict(partial(network, weights=weights), points)
        squares = ((size * predictions - values[rows]) / units[rows]).square()
        kinds, others = data.functionals.kind[rows], {"KL": network.divergence() / _PAPER_BATCH}
        if settings.weights.keys() & _SHAPE_TERMS:
            others |= _shape_losses(network, weights, batches.at(points[:32]), channel.plus)
        return {_term_name(k): squares[kinds == k].mean() for k in kinds.unique().tolist()}, others

    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), fused=True)
    slow = [parameter.detach().clone() for parameter in network.parameters()]
    history: list[dict[str, float]] = []
    for step in trange(settings.steps, desc=f"NNGPD {channel}", disable=not progress, delay=1):
        share = min((step + 1) / _WARM_UP_STEPS, 1 - step / settings.steps)
        optimizer.param_groups[0]["lr"] = share * settings.learning_rate
        of_data, others = losses()
        terms = of_data | others
        weighted = [settings.weights.get(name, name in of_data) * terms[name] for name in terms]
        total = torch.stack(weighted).sum()
        optimizer.zero_grad()
        total.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        history.append(
            {name: float(term.detach()) for name, term in {"total": total, **terms}.items()}
        )
        if (step + 1) % _LOOKAHEAD_STEPS == 0:
            with torch.no_grad():
                for anchor, parameter in zip(slow, network.parameters(), strict=True):
                    parameter.copy_(anchor.lerp_(parameter, _LOOKAHEAD_SHARE))

    draws = [network.eval().draw().detach() for _ in range(settings.draws)]

    def members(*point: Tensor) -> Tensor:
        encoded = encoder(*point)
        return size * torch.stack([network(encoded, weights) for weights in draws])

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
