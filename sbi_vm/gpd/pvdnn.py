"""The principal-value network: one small network for H⁺ per replica, all trained as one batch."""

import math
from dataclasses import dataclass
from itertools import pairwise

import pandas as pd
import torch
from torch import Tensor, nn
from tqdm.auto import trange

from sbi_vm.errors import InputError
from sbi_vm.gpd.batches import NETWORK_RULE, PointBatches, network_flavour
from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.posterior import EnsembleOfGPDs
from sbi_vm.simulators.gpd.operators import Rule
from sbi_vm.simulators.gpd.relations import polynomiality_residual

__all__ = ["PVNetworks", "PVSettings", "fit_pvdnn"]

_ROWS_IN_CACHE = 4096


@dataclass(frozen=True)
class PVSettings:
    """The penalties act on H⁺ in units of its typical size, beside a χ² per datum.

    Attributes:
        noise: whether replicas differ in their data, or only in their initialization.
        beta: the power of the endpoint factor (1 − |x|)^β; its start, if `train_beta`.
        grid_points: of the grid on [−1, 1] on which the curvature in x is measured.
        rule: `ExcisedRule()` is the paper's.
    """

    replicas: int = 50
    noise: bool = True
    width: int = 64
    depth: int = 2
    beta: float = 2.0
    train_beta: bool = False
    lambda_x: float = 1e-6
    lambda_xi: float = 0.0
    lambda_t: float = 0.0
    lambda_poly: float = 0.0
    grid_points: int = 181
    rule: Rule = NETWORK_RULE
    steps: int = 1200
    batch_points: int = 8
    learning_rate: float = 2e-2


class PVNetworks(nn.Module):
    """H⁺ = (1 − |x|)^β [f(x) − f(−x)]/2 for every replica, along a new first axis."""

    def __init__(self, batches: PointBatches, settings: PVSettings) -> None:
        super().__init__()
        self._inputs, count = batches.inputs, settings.replicas
        sizes = list(pairwise([4, *[settings.width] * settings.depth, 1]))

        def uniform(inputs: int, *shape: int) -> Tensor:
            return (2 * torch.rand(count, *shape) - 1) / math.sqrt(inputs)

        self.weights = nn.ParameterList([uniform(i, i, o) for i, o in sizes])
        self.biases = nn.ParameterList([uniform(i, 1, o) for i, o in sizes])
        self._steepen(batches)
        start = math.log(math.expm1(settings.beta))
        self.raw_beta = nn.Parameter(torch.full((count, 1), start), settings.train_beta)

    @torch.no_grad()
    def _steepen(self, batches: PointBatches) -> None:
        """Start the first layer with steps in x and ξ on every scale down to the smallest ξ."""
        weights, biases, xi = self.weights[0], self.biases[0], batches.kinematics[:, 0]
        smallest = float(xi.where(xi > 0, 1).min())
        slopes = smallest ** -torch.rand_like(weights[:, 0])
        origin, unit = (
            batches.inputs(xi[:1], xi.new_tensor(v), xi[:1], xi[:1])[0, 1] for v in (0, 1)
        )
        weights[:, 0] *= 2 * slopes
        weights[:, 1] *= 2 * slopes / (unit - origin)
        biases[:, 0] -= weights[:, 1] * origin

    @property
    def beta(self) -> Tensor:
        return nn.functional.softplus(self.raw_beta)

    def forward(self, x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        inputs = self._inputs(x, xi, t, Q2)
        rows = inputs.reshape(-1, 4)
        both = torch.cat([rows, rows * rows.new_tensor([-1, 1, 1, 1])])
        # A few replicas at a time, so that their activations stay in the cache.
        group = max(1, _ROWS_IN_CACHE // len(both))
        outputs = []
        for layers in zip(*(p.split(group) for p in (*self.weights, *self.biases)), strict=True):
            hidden = both.expand(len(layers[0]), -1, -1)
            for index in range(len(self.weights)):
                activated = hidden.tanh_() if index else hidden
                hidden = torch.baddbmm(layers[len(self.weights) + index], activated, layers[index])
            outputs.append(hidden[..., 0])
        forward, mirrored = torch.cat(outputs).chunk(2, 1)
        envelope = (1 - rows[:, 0].abs()).clamp(min=1e-30) ** self.beta
        return (envelope * (forward - mirrored) / 2).view(-1, *inputs.shape[:-1])


def _penalties(
    networks: PVNetworks, at: tuple[Tensor, ...], settings: PVSettings
) -> dict[str, Tensor]:
    """Each replica's penalties at one kinematic point, on a random part of the grid in x."""
    spacing = 2 / (settings.grid_points - 1)
    x = spacing * torch.randint(1, settings.grid_points // 2, (1, 12))
    found = {}
    for axis, name, weight, step in (
        (0, "curvature in x", settings.lambda_x, spacing),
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


def fit_pvdnn(
    data: GPDData, settings: PVSettings | None = None, progress: bool = True
) -> EnsembleOfGPDs:
    """Fit H⁺ to its real parts, and to whatever imaginary parts and even moments there are."""
    settings = settings or PVSettings()
    channel = Channel("H", network_flavour(data, "pvdnn"))
    if channel not in data.by_channel():
        raise InputError("Method 'pvdnn' needs CFFs or even moments. Add some, or use 'gaussian'.")
    data = data.only([channel])
    batches, size = PointBatches(data, settings.rule), data.typical_size()
    targets = data.draw_replicas(settings.replicas) if settings.noise else data.values[None]
    targets, errors = (targets / size).float(), (data.noise.errors / size).float()

    networks = PVNetworks(batches, settings)
    # Adam works element by element, so summing the losses keeps the replicas independent.
    optimizer = torch.optim.Adam(
        networks.parameters(), settings.learning_rate, (0.9, 0.99), fused=True
    )
    history = []
    for step in trange(settings.steps, desc="PV networks", disable=not progress, delay=1):
        optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / settings.steps)
        points = batches.choose(settings.batch_points)
        rows, predictions = batches.predict(networks, points)
        terms = {"χ² per datum": ((predictions - targets[:, rows]) / errors[rows]).square().mean(1)}
        terms |= _penalties(networks, batches.at(points[:1]), settings)
        losses = torch.stack(list(terms.values()))
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
        history.append(losses.detach().median(1).values)
    table = pd.DataFrame(torch.stack(history).numpy(), columns=list(terms))
    return EnsembleOfGPDs({channel: lambda *point: size * networks(*point)}, {str(channel): table})
