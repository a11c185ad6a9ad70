"""Between lab momenta and the kinematics and angles, on a proton at rest.

Vectors run along the first axis, with the energy first. The beam is along +z unless its momentum
is given, and a collider's `target` is brought to rest first. Columns are named `electron_px`,
`proton_py`, `plus_pz` and so on.
"""

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.kinematics import (
    PROTON_MASS,
    Meson,
    epsilon,
    production_frame,
)
from sbi_vm.simulators.vector_meson.runs import Columns

__all__ = ["momentum_names", "spin_azimuth_about_photon", "to_angles", "to_momenta"]


def momentum_names(particle: str) -> list[str]:
    return [f"{particle}_p{axis}" for axis in "xyz"]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))])


def _unit(a: Tensor) -> Tensor:
    return a * _dot(a, a).rsqrt()


def _on_shell(momentum: Tensor, mass: float | Tensor) -> Tensor:
    return torch.cat([(_dot(momentum, momentum) + mass**2).sqrt()[None], momentum])


def _square(p: Tensor) -> Tensor:
    return p[0] ** 2 - _dot(p[1:], p[1:])


def _boost(p: Tensor, frame: Tensor, direction: int = -1) -> Tensor:
    """p in the rest frame of `frame`; or with direction +1, from that frame."""
    mass, momentum = _square(frame).sqrt(), direction * frame[1:]
    energy = (frame[0] * p[0] + _dot(momentum, p[1:])) / mass
    return torch.cat([energy[None], p[1:] + momentum * ((p[0] + energy) / (frame[0] + mass))])


def _azimuth(vector: Tensor, photon: Tensor, lepton_normal: Tensor) -> Tensor:
    """Schilling and Wolf's angle about the photon, from the hadron plane to the lepton plane."""
    normal = _cross(photon, vector)
    return torch.atan2(_dot(_cross(normal, lepton_normal), photon), _dot(normal, lepton_normal))


def to_angles(
    columns: Columns,
    meson: Meson,
    beam_energy: float | Tensor,
    lepton_mass: float,
    spin_azimuth: float | None = None,
) -> dict[str, Tensor]:
    """Kinematics and angles. One hadron may be absent, and is then the missing momentum.

    Args:
        spin_azimuth: the lab azimuth of a transverse target spin, for `phi_spin`.
    """

    def momentum(particle: str) -> Tensor:
        return torch.stack([columns[name].double() for name in momentum_names(particle)])

    def at_rest_on_target(lab: Tensor, mass: float) -> Tensor:
        if "target_px" not in columns:
            return _on_shell(lab, mass)
        return _boost(_on_shell(lab, mass), _on_shell(momentum("target"), PROTON_MASS))

    scattered = at_rest_on_target(momentum("electron"), lepton_mass)
    zeros = torch.zeros_like(scattered[0])
    along_z = torch.stack([zeros, zeros, ((zeros + beam_energy) ** 2 - lepton_mass**2).sqrt()])
    if "target_px" in columns:
        along_z = along_z * (1 - 2 * (columns["target_pz"] > 0))
    beam = at_rest_on_target(momentum("beam") if "beam_px" in columns else along_z, lepton_mass)
    photon = beam - scattered
    total = torch.cat([photon[:1] + PROTON_MASS, photon[1:]])
    masses = meson.masses
    seen = {n: at_rest_on_target(momentum(n), masses[n]) for n in masses if f"{n}_px" in columns}
    missing = total[1:] - sum(p[1:] for p in seen.values())
    hadrons = {n: seen[n] if n in seen else _on_shell(missing, masses[n]) for n in masses}
    recoil = hadrons.pop("proton")
    vector_meson = torch.stack(list(hadrons.values())).sum(0)

    Q2, axis = -_square(photon), _unit(photon[1:])
    xB = Q2 / (2 * PROTON_MASS * photon[0])
    lepton_normal = _unit(_cross(beam[1:], scattered[1:]))
    in_centre = _boost(vector_meson, total)
    z = _unit(in_centre[1:])
    y = _unit(_cross(axis, z))
    at_rest = {name: _boost(_boost(p, total), in_centre)[1:] for name, p in hadrons.items()}
    # Three pions are analysed by the normal of their plane.
    analyser = _cross(at_rest["plus"], at_rest["minus"]) if "zero" in at_rest else at_rest["plus"]
    # A measured recoil gives t far more precisely than the photon and the meson do.
    from_recoil = PROTON_MASS**2 + meson.masses["proton"] ** 2 - 2 * PROTON_MASS * recoil[0]
    found = {
        "Q2": Q2,
        "xB": xB,
        "t": from_recoil if "proton" in seen else _square(photon - vector_meson),
        "epsilon": epsilon(Q2, xB, beam[0], lepton_mass),
        "pT2": _cross(axis, vector_meson[1:]).square().sum(0),
        "mass": _square(vector_meson).sqrt(),
        "missing_energy": total[0] - vector_meson[0] - recoil[0],
        "cos_theta": _dot(_unit(analyser), z).clamp(-1, 1),
        "phi_decay": torch.atan2(_dot(analyser, y), _dot(analyser, _cross(y, z))),
        "phi_prod": _azimuth(z, axis, lepton_normal),
    }
    if "beam_px" in columns or "target_px" in columns:
        found["beam_energy"] = beam[0]
    if spin_azimuth is not None:
        spin = torch.stack([(zeros + spin_azimuth).cos(), (zeros + spin_azimuth).sin(), zeros])
        found["phi_spin"] = _azimuth(spin, axis, lepton_normal)
    return found


def spin_azimuth_about_photon(from_lepton: Tensor, sin_photon_angle: Tensor) -> Tensor:
    """Φ_S of a spin across the beam, whose lab azimuth exceeds the lepton's by `from_lepton`."""
    return -torch.atan2(from_lepton.sin(), from_lepton.cos() * (1 - sin_photon_angle**2).sqrt())


def to_momenta(
    columns: Columns, meson: Meson, beam_energy: float, lepton_mass: float
) -> dict[str, Tensor]:
    """The inverse of `to_angles` for two daughters, given `mass` and the lab `phi_lepton` too."""
    names = ("Q2", "xB", "t", "mass", "phi_lepton", "phi_prod", "phi_decay", "cos_theta")
    Q2, xB, t, mass, azimuth, phi_prod, phi, cos = (columns[name].double() for name in names)

    def direction(cos: Tensor, phi: Tensor, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        return (1 - cos**2).clamp(min=0).sqrt() * (phi.cos() * x + phi.sin() * y) + cos * z

    transfer, beam = Q2 / (2 * PROTON_MASS * xB), (beam_energy**2 - lepton_mass**2) ** 0.5
    size = ((beam_energy - transfer) ** 2 - lepton_mass**2).sqrt()
    cos_lepton = (beam_energy * (beam_energy - transfer) - lepton_mass**2 - Q2 / 2) / (beam * size)
    lab_x, lab_y, lab_z = torch.eye(3).to(Q2)[..., None]
    scattered = size * direction(cos_lepton, azimuth, lab_x, lab_y, lab_z)
    total = torch.cat([(transfer + PROTON_MASS)[None], beam * lab_z - scattered])

    axis, normal = _unit(total[1:]), azimuth.cos() * lab_y - azimuth.sin() * lab_x
    frame = production_frame(Q2, xB, meson, mass)
    z = direction(frame.cos_angle(t), -phi_prod, _cross(normal, axis), normal, axis)
    y = phi_prod.cos() * normal + phi_prod.sin() * _cross(normal, axis)
    in_centre = _on_shell(frame.meson_momentum * z, mass)
    plus_mass, minus_mass = meson.masses["plus"], meson.masses["minus"]
    breakup = (((mass**2 + plus_mass**2 - minus_mass**2) / (2 * mass)) ** 2 - plus_mass**2).sqrt()
    plus = _on_shell(breakup * direction(cos, phi, _cross(y, z), y, z), plus_mass)
    plus, both = _boost(_boost(plus, in_centre, 1), total, 1)[1:], _boost(in_centre, total, 1)[1:]
    momenta = {
        "electron": scattered,
        "proton": total[1:] - both,
        "plus": plus,
        "minus": both - plus,
    }
    return {
        name: component
        for particle, momentum in momenta.items()
        for name, component in zip(momentum_names(particle), momentum, strict=True)
    }
