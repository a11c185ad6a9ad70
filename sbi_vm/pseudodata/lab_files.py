"""Pseudo-data and Monte Carlo as lab four-vectors, with settings that are ready to fit."""

import math
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args

import pandas as pd
import torch
from tqdm.auto import tqdm

from sbi_vm.amplitudes.quantities import Conventions, quantities
from sbi_vm.amplitudes.settings import MesonName, TierName
from sbi_vm.errors import InputError, suggestion
from sbi_vm.io.folders import claimed, staged
from sbi_vm.io.lund import write_lund
from sbi_vm.io.products import PSEUDO_DATA
from sbi_vm.pseudodata.angle_files import check_size, file_name, run_table, to_frame, write_settings
from sbi_vm.pseudodata.surrogate import DetectorSurrogate
from sbi_vm.seeding import seeded
from sbi_vm.simulators.vector_meson.amplitudes import Tier, get_tier
from sbi_vm.simulators.vector_meson.detectors import Detector
from sbi_vm.simulators.vector_meson.four_vectors import to_angles
from sbi_vm.simulators.vector_meson.gauge import fix_gauge
from sbi_vm.simulators.vector_meson.kinematics import LEPTONS, MESONS, mass_of
from sbi_vm.simulators.vector_meson.lab_detector import ToyLabDetector
from sbi_vm.simulators.vector_meson.lab_events import SPIN_AZIMUTH, LabGenerator
from sbi_vm.simulators.vector_meson.models import TruthModel, load_truth, phi_like, rho_like
from sbi_vm.simulators.vector_meson.runs import clas12_runs, concatenate

__all__ = ["FileFormat", "generate_lab"]

FileFormat = Literal["root", "parquet", "lund"]
_TRUTHS: dict[str, TruthModel] = {"phi": phi_like, "rho0": rho_like, "kstar": phi_like}
_LEPTON = LEPTONS["electron"], mass_of(LEPTONS["electron"])
_BINS = 4


def generate_lab(
    output: str | Path,
    *,
    file_format: FileFormat = "root",
    tier: TierName = "unpolarized",
    meson: MesonName = "phi",
    truth: TruthModel | str | Path | None = None,
    detector: Detector | str | Path | None = None,
    Q2: tuple[float, float] = (1.8, 2.6),
    xB: tuple[float, float] = (0.22, 0.30),
    minus_t: tuple[float, float] = (0.5, 1.7),
    events: int = 40_000,
    mc_factor: float = 20,
    seed: int = 0,
    progress: bool = True,
) -> Path:
    """Write data, flat MC, `truth.csv` and `analysis.toml`, and return the last path.

    `generated_….lund` (or .root, .parquet) holds the data before the detector, for your own
    simulation. LUND cannot pair generated with reconstructed momenta, so its MC is Parquet.

    Args:
        truth: a function of the tensors Q2, xB and t that gives 9 or 18 complex amplitudes for
            each event, in √(nb/GeV²); or a Python file that defines one as `amplitudes`.
        detector: CLAS12-like by default; or the folder of a trained surrogate.
        events: the expected number of accepted events, over all runs and four bins of |t|.
        mc_factor: the number of accepted MC rows for each of those events.
    """
    if file_format not in get_args(FileFormat):
        raise InputError(
            f"Unknown format '{file_format}'. {suggestion(file_format, get_args(FileFormat))}"
        )
    if meson not in _TRUTHS:
        raise InputError(f"Four-vectors are generated only for {', '.join(_TRUTHS)}.")
    check_size(events, mc_factor)
    if not all(0 < low < high for low, high in (Q2, xB, minus_t)) or xB[1] >= 1:
        raise InputError("Each range must be two rising positive numbers, with xB below 1.")
    chosen, model = get_tier(tier), load_truth(truth or _TRUTHS[meson], get_tier(tier))
    if isinstance(detector, str | Path):
        detector = DetectorSurrogate.load(detector)
    detector, t = detector or ToyLabDetector(), (-minus_t[1], -minus_t[0])
    generators = [
        LabGenerator(run, meson, model, Q2, xB, t, detector=detector) for run in clas12_runs(chosen)
    ]
    edges = [round(edge, 4) for edge in torch.linspace(*minus_t, _BINS + 1).tolist()]
    settings, seen = [f'meson = "{meson}"', "", "[bins]", f"minus_t = {edges}"], []
    with seeded(seed), claimed(output, PSEUDO_DATA), staged(output) as scratch:
        rates = [g.cross_section * _mean_acceptance(g) for g in generators]
        luminosity = float(f"{events / sum(rates):.4g}")
        bar = tqdm(generators, "Generating", unit="run", disable=not progress, delay=0.5)
        for generator, rate in zip(bar, rates, strict=True):
            run, flat = generator.run, replace(generator, model=None)
            generated = generator.events(luminosity * generator.cross_section)
            data = {n: v for n, v in generator.detect(generated).items() if not n.endswith("_true")}
            seen.append(to_frame(to_angles(data, MESONS[meson], run.beam_energy, _LEPTON[1])))
            chunks = flat.chunks(mc_factor * luminosity * rate / _mean_acceptance(flat))
            counts, parts = zip(*((len(c["t"]), flat.detect(c)) for c in chunks), strict=True)
            mc = to_frame(concatenate(list(parts))).drop(
                columns=["helicity", "target_spin"], errors="ignore"
            )
            name, mc_format = file_name(run, chosen), file_format.replace("lund", "parquet")
            _write(to_frame(generated), scratch / f"generated_{name}.{file_format}", generator)
            _write(to_frame(data), scratch / f"data_{name}.{file_format}", generator)
            _write(mc, scratch / f"mc_{name}.{mc_format}", generator)
            settings += run_table(
                run, f"data_{name}.{file_format}", f"mc_{name}.{mc_format}", luminosity
            )
            settings += [f"spin_azimuth_degrees = {math.degrees(SPIN_AZIMUTH)}"] * (
                run.target == "transverse"
            )
            ranges = f"Q2 = {list(Q2)}, xB = {list(xB)}, minus_t = {list(minus_t)}"
            settings.append(f"generated = {{ events = {sum(counts)}, {ranges} }}")
        write_settings(
            scratch, settings, _at_mean_kinematics(pd.concat(seen), edges, model, chosen)
        )
    return Path(output) / "analysis.toml"


def _mean_acceptance(generator: LabGenerator) -> float:
    events, energy = generator.events(20_000), generator.run.beam_energy
    acceptance = float(generator.detector.acceptance(events, energy).mean())
    if not acceptance > 1e-3:
        raise InputError(
            f"The detector accepts under 0.1% of the events at {energy} GeV. Choose other ranges."
        )
    return acceptance


def _write(frame: pd.DataFrame, path: Path, generator: LabGenerator) -> None:
    if path.suffix == ".lund":
        meson = MESONS[str(generator.meson)]
        hadrons = {name: (pdg, meson.masses[name]) for name, pdg in meson.final_state.items()}
        write_lund(frame, path, {"electron": _LEPTON, **hadrons}, generator.run.beam_energy)
    elif path.suffix == ".root":
        from sbi_vm.io.root import write_root  # uproot is slow to import

        write_root(frame, path)
    else:
        frame.to_parquet(path, index=False)


def _at_mean_kinematics(
    events: pd.DataFrame, edges: list[float], model: TruthModel, tier: Tier
) -> pd.DataFrame:
    rows = []
    for low, high in pairwise(edges):
        mean = events[events["t"].between(-high, -low)].mean()
        amplitudes = model(*(torch.tensor([mean[name]]).float() for name in ("Q2", "xB", "t")))
        theta = tier.parameters(fix_gauge(amplitudes, tier))
        rows.append(quantities(theta, mean["epsilon"], Conventions(tier, True)))
    return pd.concat(rows)
