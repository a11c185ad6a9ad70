"""The principal-value network: one small network for H⁺ per replica, all trained as one batch."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import get_args

import pandas as pd
import torch
from torch import Tensor, nn
from tqdm.auto import trange

from sbi_vm.errors import InputError
from sbi_vm.gpd.batches import NETWORK_RULE, PointBatches, network_flavour
from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.forms import NUM_INPUTS, Encoder, FormName, PlainEncoder, ShapeEncoder
from sbi_vm.gpd.posterior import EnsembleOfGPDs
from sbi_vm.simulators.gpd.operators import Rule
from sbi_vm.simulators.gpd.relations import polynomiality_residual

__all__ = ["PVNetworks", "PVSettings", "fit_pvdnn"]

_ROWS_IN_CACHE = 4096
# Tuned with β by closure on the test function, as the paper does.
_PLAIN_GAIN, _PLAIN_LAMBDA_X = 0.2, 2e-5
_WARM_UP_STEPS = 50


@dataclass(frozen=True)
class PVSettings:
    """The penalties act on H⁺ in units of its typical size, beside a χ² per datum.

    Attributes:
        form: "plain" is the paper's, H⁺ = (1 − |x|)^β [f(x) − f(−x)]/2, and "shapes" is that of
            `ShapeEncoder`. By default one network of each is trained, and the better fit decides.
        noise: whether replicas differ in their data, or only in their initialization.
        beta: β of the plain form; its start, if `train_beta`.
        lambda_x: the weight of the curvature in x; by default 2e-5 in the plain form, and else 0.
        grid_points: of the grid on [−1, 1] on which the curvature in x is measured.
        rule: `ExcisedRule()` is the paper's.
    """

    replicas: int = 50
    noise: bool = True
    width: int = 64
    depth: int = 2
    beta: float = 3.85
    train_beta: bool = False
    lambda_x: float | None = None
    lambda_xi: float = 0.0
    lambda_t: float = 0.0
    lambda_poly: float = 0.0
    grid_points: int = 181
    rule: Rule = NETWORK_RULE
    steps: int = 1200
    batch_points: int = 8
    learning_rate: float = 2e-2
    form: FormName | None = None


class PVNetworks(nn.Module):
    """H⁺ for every replica, along a new first axis."""

    def __init__(self, encoder: Encoder, settings: PVSettings) -> None:
        super().__init__()
        self._encoder, count = encoder, settings.replicas
        sizes = list(pairwise([NUM_INPUTS, *[settings.width] * settings.depth, encoder.outputs]))

        def uniform(inputs: int, *shape: int) -> Tensor:
            return (2 * torch.rand(count, *shape) - 1) / math.sqrt(inputs)

        self.weights = nn.ParameterList([uniform(i, i, o) for i, o in sizes])
        self.biases = nn.ParameterList([uniform(i, 1, o) for i, o in sizes])
        start = math.log(math.expm1(settings.beta))
        self.raw_beta = nn.Parameter(torch.full((count, 1), start), settings.train_beta)

    @property
    def beta(self) -> Tensor:
        return nn.functional.softplus(self.raw_beta)

    def _outputs(self, rows: Tensor) -> Tensor:
        # A few replicas at a time, so that their activations stay in the cache.
        group, outputs = max(1, _ROWS_IN_CACHE // len(rows)), []
        for layers in zip(*(p.split(group) for p in (*self.weights, *self.biases)), strict=True):
            hidden = rows.expand(len(layers[0]), -1, -1)
            for index in range(len(self.weights)):
                activated = hidden.tanh_() if index else hidden
                hidden = torch.baddbmm(layers[len(self.weights) + index], activated, layers[index])
            outputs.append(hidden)
        return torch.cat(outputs)

    def of_encoded(self, encoded: Tensor) -> Tensor:
        rows = encoded.flatten(0, -2)
        if isinstance(self._encoder, ShapeEncoder):
            values = self._encoder.combine(rows, self._outputs(rows[:, :NUM_INPUTS]))
        else:
            both = torch.cat([rows, rows * rows.new_tensor([-1, 1, 1, 1])])
            forward, mirrored = self._outputs(both)[..., 0].chunk(2, 1)
            values = (1 - rows[:, 0].abs()).clamp(min=1e-30) ** self.beta * (forward - mirrored) / 2
        return values.view(-1, *encoded.shape[:-1])

    def forward(self, x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        return self.of_encoded(self._encoder(x, xi, t, Q2))


def _penalties(
    networks: PVNetworks, at: tuple[Tensor, ...], settings: PVSettings
) -> dict[str, Tensor]:
    """Each replica's penalties at one kinematic point, on a random part of the grid in x."""
    spacing = 2 / (settings.grid_points - 1)
    x = spacing * torch.randint(1, settings.grid_points // 2, (1, 12))
    in_x, found = settings.lambda_x, {}
    if in_x is None and settings.form == "plain":
        in_x = _PLAIN_LAMBDA_X
    for axis, name, weight, step in (
        (0, "curvature in x", in_x, spacing),
        (1, "curvature in ξ", settings.lambda_xi, 0.01),
        (2, "curvature in t", settings.lambda_t, 0.02),
    ):
        if weight:
            point = [x, *at]
            point[axis] = point[axis] + step * torch.tensor([[-1.0], [0.0], [1.0]])
            second = networks(*point).diff(2, dim=1) / step**2
            found[name] = weight * 2 * second.square().mean((1, 2))
    if settings.lambda_poly:
        t, Q2 = at[1][0, 0], at[2][0, 0]
        residuals = [polynomiality_residual(networks, n, t, Q2, NETWORK_RULE) for n in (2, 4)]
        found["polynomiality"] = settings.lambda_poly * torch.cat(residuals, 1).square().mean(1)
    if settings.train_beta:
        found["β prior"] = 0.01 * (networks.beta[:, 0] - settings.beta) ** 2
    return found


def _train(data: GPDData, settings: PVSettings, progress: bool) -> EnsembleOfGPDs:
    kinematics, size = data.functionals.points[0], data.typical_size()
    plain = settings.form == "plain"
    encoder = PlainEncoder(kinematics, _PLAIN_GAIN) if plain else ShapeEncoder(kinematics, True)
    batches, networks = PointBatches(data, settings.rule, encoder), PVNetworks(encoder, settings)
    targets = data.draw_replicas(settings.replicas) if settings.noise else data.values[None]
    targets, errors = (targets / size).float(), (data.noise.errors / size).float()

    # Adam works element by element, so summing the losses keeps the replicas independent.
    optimizer = torch.optim.Adam(
        networks.parameters(), settings.learning_rate, (0.9, 0.99), fused=True
    )
    history = []
    for step in trange(settings.steps, desc="PV networks", disable=not progress, delay=1):
        share = min((step + 1) / _WARM_UP_STEPS, 1 - step / settings.steps)
        optimizer.param_groups[0]["lr"] = share * settings.learning_rate
        points = batches.choose(settings.batch_points)
        rows, predictions = batches.predict(networks.of_encoded, points)
        terms = {"χ² per datum": ((predictions - targets[:, rows]) / errors[rows]).square().mean(1)}
        terms |= _penalties(networks, batches.at(points[:1]), settings)
        losses = torch.stack(list(terms.values()))
        optimizer.zero_grad()
        losses.sum().backward()
        _normalize_gradients(networks)
        optimizer.step()
        history.append(losses.detach().median(1).values)
    table = pd.DataFrame(torch.stack(history).numpy(), columns=list(terms))
    channel = next(iter(data.by_channel()))
    return EnsembleOfGPDs({channel: lambda *point: size * networks(*point)}, {str(channel): table})


def _normalize_gradients(networks: PVNetworks) -> None:
    """Cap each replica's at a norm of 1, or the few most precise data would set every step."""
    gradients = [p.grad.flatten(1) for p in networks.parameters() if p.grad is not None]
    norms = torch.stack([gradient.norm(dim=1) for gradient in gradients]).norm(dim=0)
    for gradient in gradients:
        gradient /= norms.clamp(min=1)[:, None]


def _better_form(data: GPDData, settings: PVSettings, progress: bool) -> FormName:
    def misfit(form: FormName) -> float:
        pilot = _train(data, replace(settings, form=form, replicas=2, noise=False), progress)
        return float(((pilot.predict(data) - data.values) / data.noise.errors).norm())

    return min(get_args(FormName), key=misfit)


def fit_pvdnn(
    data: GPDData, settings: PVSettings | None = None, progress: bool = True
) -> EnsembleOfGPDs:
    """Fit H⁺ to its real parts, and to whatever imaginary parts and even moments there are.

    The members are the replicas, so the band is the paper's: without the closure error.
    """
    settings = settings or PVSettings()
    channel = Channel("H", network_flavour(data, "pvdnn"))
    if channel not in data.by_channel():
        raise InputError("Method 'pvdnn' needs CFFs or even moments. Add some, or use 'gaussian'.")
    data = data.only([channel])
    form = settings.form or _better_form(data, settings, progress)
    return _train(data, replace(settings, form=form), progress)
