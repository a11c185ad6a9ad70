"""The diffusion process, written with an angle: y(t) = cos t · y(0) + sin t · noise.

So ᾱ = cos²t. The velocity v = dy/dt is what networks predict. It vanishes for a standard normal
y(0), so the closer the data are to that, the fewer steps the samplers need.
"""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise

import torch
from torch import Tensor

__all__ = ["CosineSchedule", "LinearSchedule", "Velocity", "ancestral", "integrate"]

Velocity = Callable[[Tensor, float], Tensor]


class CosineSchedule:
    """Reaches zero signal, and spends most of its steps at low noise, where details form."""

    def angles(self, fraction: Tensor) -> Tensor:
        return math.pi / 2 * fraction**2


class LinearSchedule:
    """The paper's 200 steps, with β from 1e-4 to 0.02. It stops short, at ᾱ = 0.13."""

    def __init__(self) -> None:
        signal = torch.cumprod(1 - torch.linspace(1e-4, 2e-2, 200, dtype=torch.float64), 0)
        self._angles = torch.cat([signal.new_zeros(1), signal.sqrt().acos()])

    def angles(self, fraction: Tensor) -> Tensor:
        return self._angles.to(fraction)[(200 * fraction - 1e-4).ceil().long()]


def integrate(velocity: Velocity, y: Tensor, angles: Iterable[float]) -> Tensor:
    """Follow dy/dt = v through the angles, in either direction, by two-step Adams-Bashforth."""
    previous: tuple[Tensor, float] | None = None
    for start, end in pairwise(angles):
        v, step = velocity(y, start), end - start
        slope = v if previous is None else v + (v - previous[0]) * (step / (2 * previous[1]))
        y, previous = y + step * slope, (v, step)
    return y


def ancestral(velocity: Velocity, y: Tensor, angles: Iterable[float]) -> Tensor:
    """The reverse chain of Ho et al. (2020) with variance β, through falling angles."""
    for start, end in pairwise(angles):
        clean = math.cos(start) * y - math.sin(start) * velocity(y, start)
        alpha = (math.cos(start) / math.cos(end)) ** 2
        mean = math.cos(end) * (1 - alpha) * clean + math.sqrt(alpha) * math.sin(end) ** 2 * y
        y = mean / math.sin(start) ** 2
        if end > 0:
            y = y + math.sqrt(1 - alpha) * torch.randn_like(y)
    return y
