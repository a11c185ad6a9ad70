"""True amplitudes in √(nb/GeV²): a user's, or invented ones of a realistic size and shape."""

import runpy
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from sbi_vm.errors import InputError
from sbi_vm.simulators.vector_meson.amplitudes import Tier

__all__ = ["TruthModel", "load_truth", "phi_like", "rho_like", "shape_at"]

# Q², x_B and t of many events in; 9 or 18 complex amplitudes for each out.
TruthModel = Callable[[Tensor, Tensor, Tensor], Tensor]

_SIZES = torch.tensor(
    [
        *(0.7, -0.68 + 0.2j, 0.16 - 0.04j, 0.03j, -0.05 + 0.02j),
        *(0.16 + 0.08j, 0.05 - 0.03j, -0.03 + 0.02j, 0.04j),
        *(0.03j, 0.06 - 0.08j, 0.05 + 0.03j, -0.02, 0.02j, 0.03, -0.02j, 0.01, 0.02),
    ]
)
_POWERS = torch.tensor([0, 0, 1, 1, 2, 0, 0, 0, 0, *[1] * 9])
_NATURAL = torch.arange(18) % 9 < 5


def load_truth(truth: TruthModel | str | Path, tier: Tier) -> TruthModel:
    """With exactly the tier's amplitudes."""
    if isinstance(truth, str | Path):
        if not Path(truth).is_file() or "amplitudes" not in (defined := runpy.run_path(str(truth))):
            raise InputError(f"{truth} must be a Python file that defines amplitudes(Q2, xB, t).")
        function = defined["amplitudes"]
    else:
        function = truth

    def model(Q2: Tensor, xB: Tensor, t: Tensor) -> Tensor:
        amplitudes = torch.as_tensor(function(Q2, xB, t)).to(torch.complex64)
        if amplitudes.shape not in ((len(t), 9), (len(t), 18)):
            raise InputError(
                f"The truth gave shape {tuple(amplitudes.shape)} for {len(t)} events. It must give "
                "a row of 9 or 18 amplitudes for each."
            )
        return torch.nn.functional.pad(amplitudes, (0, tier.num_amplitudes - amplitudes.shape[1]))

    return model


def shape_at(minus_t: Tensor, unnatural: bool) -> Tensor:
    """18 amplitudes of order one, which rise with powers of √−t and fall exponentially."""
    rise, fall = minus_t.sqrt(), torch.exp(-0.6 * (minus_t - 0.75))
    factors = torch.stack([fall, fall * rise, fall * minus_t], -1)[..., _POWERS]
    return factors * (_SIZES * (_NATURAL | unnatural))


def _with_scaling(shape: Tensor, Q2: Tensor, xB: Tensor, t: Tensor, size: float) -> Tensor:
    # R grows like Q², and the cross section falls like a squared meson propagator.
    shape[..., 1] *= (Q2 / 2.2).sqrt()
    return shape * (size * torch.exp(0.6 * t) * (1 - xB) / (1 + Q2))[..., None]


def phi_like(Q2: Tensor, xB: Tensor, t: Tensor) -> Tensor:
    """No unnatural-parity exchange, and a slope of 2.4 GeV⁻²."""
    return _with_scaling(shape_at(-t, False), Q2, xB, t, 12.0)


def rho_like(Q2: Tensor, xB: Tensor, t: Tensor) -> Tensor:
    """The same with unnatural-parity exchange, and 25 times the cross section."""
    return _with_scaling(shape_at(-t, True), Q2, xB, t, 60.0)
