"""The paper's response signature: what a detector makes of two fixed sets of amplitudes."""

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.detectors import Detector
from sbi_vm.simulators.vector_meson.intensity import bilinears
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.response import Response, Summary
from sbi_vm.simulators.vector_meson.runs import Columns, Run

__all__ = ["SIGNATURE_SIZE", "distance_from", "response_signature"]

SIGNATURE_SIZE = 46
_TIER, _RUN, _EPSILON = TIERS["unpolarized"], Run(10.6, 1.0), 0.6
# One nearly conserves helicity, and the other fills every moment.
_PROBES = torch.tensor(
    [
        [0.7, -0.6 + 0.3j, 0.1, 0, 0, 0, 0, 0, 0],
        [0.5, 0.2 - 0.4j, 0.3j, 0.3 - 0.1j, -0.2 + 0.2j, 0.3, 0.1j, -0.2, 0.1 + 0.2j],
    ]
)


def response_signature(detector: Detector | Columns) -> Tensor:
    """The 23 mean moments of each probe, from a toy detector or from accepted MC rows.

    They are taken at ε = 0.6 with a fully polarized beam, so they describe the detector alone.
    """
    mc = (
        LabGenerator.of_angles(_RUN, detector=detector).quadrature(2**14)
        if isinstance(detector, Detector)
        else detector
    )
    angles = {
        name: mc[name].float() for name in mc if name.startswith(("cos_theta", "phi_", "weight"))
    }
    angles["epsilon"] = torch.full_like(angles["weight"], _EPSILON)
    probes = bilinears(_PROBES, _TIER).double()
    response = Response.from_monte_carlo(angles, _RUN, _TIER)
    sums = probes @ response.fold(Summary(_TIER, angles_only=True), probes[0]).matrix.T
    return (sums[:, 1:] / sums[:, :1]).flatten().float()


def distance_from(signature: Tensor, family: Tensor) -> float:
    """The RMS difference from the nearest of a family's signatures, in units of their spread."""
    spread = family.std(0, correction=0).clamp(min=0.01)
    return float(((family - signature) / spread).square().mean(1).min().sqrt())
