"""Other people's files: each is opened with its known answer, or refused with its true cause.

Usage: python benchmarks/formats.py DATA_FOLDER
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import uproot

from sbi_vm import InputError
from sbi_vm.amplitudes.column_names import KNOWN_COLUMNS, mapping_of
from sbi_vm.amplitudes.events.event_data import open_events
from sbi_vm.amplitudes.events.sdme_table import read_sdmes
from sbi_vm.amplitudes.settings import load_analysis
from sbi_vm.io.hepdata import read_hepdata
from sbi_vm.io.tables import Request, Table, selected, whole_table
from sbi_vm.simulators.vector_meson.four_vectors import momentum_names, to_angles
from sbi_vm.simulators.vector_meson.kinematics import Meson, mass_of

Verdict = tuple[bool, str]


def table(path: Path, columns: dict[str, str] | None = None, **more: object) -> Table:
    request = Request(KNOWN_COLUMNS, mapping=mapping_of(columns or {}), known_only=True, **more)
    return whole_table(path, request, 10**6)


def refusal(call: Callable[[], object], cause: str) -> Verdict:
    try:
        call()
    except InputError as error:
        return cause in str(error), f"refused: {str(error).partition(' ')[2][:110]}"
    return False, "not refused"


def stored(path: Path, energy: float, **settings: object) -> dict[str, torch.Tensor]:
    """The events as a fit would read them."""
    run = {"data": path, "mc": path, "beam_energy": energy}
    with open_events(load_analysis({"meson": "phi", "run": [run], **settings})) as events:
        return events.data[0].stored(0).whole()


def all_values(path: Path, name: str) -> np.ndarray:
    with selected(path, Request(())) as (_, layout, _):
        return np.concatenate([part.columns[name].values for part in layout.read([name])])


def imbalance(found: Table, particles: list[str]) -> float:
    """The largest departure from momentum conservation, in GeV."""
    beam, *others = (found.frame[momentum_names(name)].to_numpy() for name in particles)
    return float(abs(beam - sum(others)).max())


def r04_00(cos_theta: torch.Tensor, leptons: bool = False) -> float:
    mean = float(cos_theta.square().mean())
    return 2 - 5 * mean if leptons else (5 * mean - 1) / 2


def hepdata(path: Path) -> Verdict:
    points = read_hepdata(path)
    right, text = refusal(lambda: read_sdmes(path, None, 0.9), "no SDME was found")
    return right and len(points) == 48, f"{len(points)} values; {text}"


def sidis(path: Path) -> Verdict:
    found = table(path, particles={"electron": [11]})
    right = len(found) == 5 and found.numbers("electron_pz")[0] == 8.5489
    return right and "weight" not in found, f"{len(found)} events, and no weight from the header"


def long_header(path: Path) -> Verdict:
    found, header = stored(path, 10.6), table(path, named=["header_11", "header_17"])
    pairs = (("Q2", header.numbers("header_11")), ("phi_prod", -header.numbers("header_17")))
    worst = max(abs(np.sin((found[name].numpy() - theirs) / 2)).max() * 2 for name, theirs in pairs)
    return worst < 1e-3, f"Q² and minus the Trento Φ agree with the header within {worst:.0e}"


def clas12(path: Path) -> Verdict:
    px, generated = (all_values(path, f"{bank}::Particle.px") for bank in ("REC", "MC"))
    found = len(table(path)), len(px), round(float(px.sum(dtype=float)), 5), len(generated)
    return found == (100, 615, -6.7013, 518), "{} events, {} rows, Σpx = {}, {} MC rows".format(
        *found
    )


def hrec(path: Path) -> Verdict:
    px = all_values(path, "NEW::bank.px")
    return len(px) > 0 and bool(np.isfinite(px).all()), f"{len(table(path))} events, {len(px)} rows"


def amptools(path: Path) -> Verdict:
    found = table(path, order=["proton", "plus", "minus"])
    across = float(np.hypot(found.numbers("beam_px"), found.numbers("beam_py")).mean())
    right, text = refusal(lambda: stored(path, 9), "real photons")
    right &= len(found) == 10 and "minus_pz" in found and (across > 0.1) == ("pol" in path.name)
    return right, f"{len(found)} events, |(Px, Py)_Beam| = {across:.2f}; the fit is {text}"


def laddu(path: Path) -> Verdict:
    found = table(path, {"kshort1": "plus", "kshort2": "minus"})
    off, negative = (
        imbalance(found, ["beam", "proton", "plus", "minus"]),
        found.numbers("weight") < 0,
    )
    text = (
        f"{len(found)} events, {negative.sum()} negative weights, momenta balance within {off:.0e}"
    )
    return len(found) == 10_000 and bool(negative.any()) and off < 0.01, text


def gluex(path: Path) -> Verdict:
    columns = {"ThrownBeam__P4": "beam", "Thrown__P4": "particles", "Thrown__PID": "pid"}
    energy = "Thrown__P4[proton_index].fE"
    found = table(path, columns, particles={"proton": [2212]}, named=[energy])
    momentum = found.frame[momentum_names("proton")].to_numpy()
    mass = np.sqrt(found.numbers(energy) ** 2 - (momentum**2).sum(1))
    right = len(found) == 1663 and "beam_pz" in found and abs(mass - mass_of(2212)).max() < 1e-4
    return right, f"{len(found)} events, thrown proton masses {mass.min():.4f} to {mass.max():.4f}"


def hzz(path: Path) -> Verdict:
    found = table(path, {"muonp4[0]": "plus"})
    with uproot.open(path) as file:
        muons = file["events/muonp4"].array().to_list()
    first = [event[0]["fP"]["fX"] if event else np.nan for event in muons]
    right = np.array_equal(found.numbers("plus_px"), first, equal_nan=True)
    return right, f"{len(found)} events, whose first muons are uproot's"


def pyamptools(path: Path) -> Verdict:
    found = table(path, {"phi": "phi_decay", "Phi": "phi_prod"})
    apart = float(np.mean(found.numbers("phi_decay") != found.numbers("phi_prod")))
    return apart == 1, f"{len(found)} events; phi and Phi differ in {apart:.0%}"


def pypwa(path: Path) -> Verdict:
    found = table(path, {"ctheta": "cos_theta", "phi": "phi_decay", "phi - psi": "phi_prod"})
    cos, psi = found.numbers("cos_theta"), found.numbers("phi_decay") - found.numbers("phi_prod")
    # With ρ¹₁₋₁ = −Im ρ²₁₋₁, the mean of cos 2ψ is P ρ¹₁₋₁ (1 − ρ⁰₀₀).
    moments = np.array([(5 * cos**2 - 1) / 2, np.cos(2 * psi) / 0.4])
    mean, error = moments.mean(1), moments.std(1) / len(found) ** 0.5
    truth = (1 / 3, 0) if "flat" in path.name else (0, 0.5)
    text = f"ρ⁰₀₀ = {mean[0]:.3f} ± {error[0]:.3f}, ρ¹₁₋₁ = {mean[1]:.3f} ± {error[1]:.3f}"
    return bool((abs(mean - truth) < 3 * error).all()), text


def phi(path: Path) -> Verdict:
    cos = stored(path, 18)["cos_theta"]
    return abs(r04_00(cos) - 0.296) < 1e-3, f"{len(cos)} events, r04_00 = {r04_00(cos):.4f}"


def jpsi(path: Path) -> Verdict:
    final = {"proton": 2212, "plus": -13, "minus": 13}
    found = table(path, particles={n: [pid] for n, pid in (final | {"electron": 11}).items()})
    columns = {name: torch.tensor(found.numbers(name)) for name in found.frame}
    value = r04_00(
        to_angles(columns, Meson(443, final), 18, mass_of(11))["cos_theta"], leptons=True
    )
    return abs(value - 0.301) < 1e-3, f"{len(found)} events, r04_00 = {value:.4f}"


CHECKS: dict[str, Callable[[Path], Verdict]] = {
    "hepdata": hepdata,
    "sidis": sidis,
    "phi_long": long_header,
    "clas12": clas12,
    "hipopy": hrec,
    "laddu_data": amptools,
    "laddu_bench": laddu,
    "gluex_analysis": gluex,
    "gluex_omega": lambda path: refusal(lambda: table(path), "never closed"),
    "uproot": hzz,
    "pyamptools": pyamptools,
    "pypwa": pypwa,
    "estarlight_phi": phi,
    "estarlight_jpsi": jpsi,
}

if __name__ == "__main__":
    wrong = 0
    for file in sorted((Path(sys.argv[1]) / "formats").iterdir()):
        right, text = next(check for n, check in CHECKS.items() if file.name.startswith(n))(file)
        print(f"{'right' if right else 'WRONG'}  {file.name}: {text}")
        wrong += not right
    sys.exit(wrong)
