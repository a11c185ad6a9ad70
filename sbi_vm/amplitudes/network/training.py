"""Training the models that `fit` draws from."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sbi_vm.amplitudes.bins import fit_each, require_one
from sbi_vm.amplitudes.events.event_data import open_events
from sbi_vm.amplitudes.events.rows import BinRows
from sbi_vm.amplitudes.network.pairs import training_pairs
from sbi_vm.amplitudes.settings import TierName, load_analysis
from sbi_vm.ddpm import DDPMConfig
from sbi_vm.ddpm.estimator import DiffusionEstimator
from sbi_vm.ddpm.storage import save_estimator, support_transform
from sbi_vm.ddpm.training import Plan
from sbi_vm.ddpm.training import train as train_estimator
from sbi_vm.devices import available_device
from sbi_vm.errors import MOST_SIMULATIONS, InputError, require_within
from sbi_vm.io.folders import claimed, require_absent, write_whole
from sbi_vm.io.output import FORMAT_VERSION, load_tensors, save_tensors
from sbi_vm.io.products import TRAINING
from sbi_vm.parallel import run_tasks
from sbi_vm.priors import AmplitudePrior
from sbi_vm.simulators.vector_meson.amplitudes import Tier, get_tier
from sbi_vm.simulators.vector_meson.family import random_detector
from sbi_vm.simulators.vector_meson.precision import PrecisionSimulator, family_root, precision_root
from sbi_vm.simulators.vector_meson.signature import response_signature

__all__ = ["train"]

_CONFIG = DDPMConfig(width=96, depth=2, encoder_depth=3, learning_rate=6e-3, sampling_steps=5)
_SIMULATIONS = {"unpolarized": 800_000, "longitudinal": 500_000, "full": 500_000}
_SHARD = 20_000
_EXPERIMENTS_PER_SHARD = 60
_SIGNATURES = 100
_ROOTS_PER_BIN, _MC_ROWS = 16, 8192


def train(
    output: str | Path,
    tier: TierName | None = None,
    *,
    analysis: str | Path | Mapping[str, Any] | None = None,
    members: int = 1,
    simulations: int | None = None,
    epochs: int = 12,
    device: str = "cpu",
    seed: int = 0,
    progress: bool = True,
) -> Path:
    """Train a model for `fit`, and return its folder. The defaults rebuild the shipped ones.

    The same call, after a kill, goes on from the finished simulations and the last checkpoint.

    Args:
        tier: "unpolarized" by default.
        analysis: train on the runs and the MC of these settings, not on the detector family.
        members: the size of an ensemble. Each member has its own simulations.
        device: where the networks train.
    """
    output, roots, device = Path(output), None, available_device(device)
    if analysis is None:
        chosen = get_tier(tier or "unpolarized")
        streams = [(seed, 0, number) for number in range(_SIGNATURES)]
        signatures = run_tasks(_signature, [()] * _SIGNATURES, streams, None)
    else:
        chosen, roots, signatures = _from_analysis(analysis, seed, progress)
        if tier not in (None, chosen.name):
            raise InputError(f"The runs of this analysis need the {chosen.name} tier, not {tier}.")
    simulations = _SIMULATIONS[chosen.name] if simulations is None else simulations
    require_within("simulations", simulations, 500, MOST_SIMULATIONS)
    require_within("members", members, 1, 1000)
    require_within("epochs", epochs, 1, 100_000)
    description = {
        "format_version": FORMAT_VERSION,
        "tier": chosen.name,
        "prior": AmplitudePrior().kind,
        "members": members,
        "simulations": simulations,
        "epochs": epochs,
        "seed": seed,
        "trained_on": "the detector family" if roots is None else "one analysis's Monte Carlo",
        "signatures": [[round(value, 4) for value in row.tolist()] for row in signatures],
    }
    with claimed(output, TRAINING):
        _build(output, description, roots, device, progress)
    return output


def _build(
    output: Path, description: dict[str, Any], roots: Tensor | None, device: str, progress: bool
) -> None:
    chosen, parts = get_tier(description["tier"]), _open_parts(output, description)
    members, simulations, epochs, seed = (
        description[key] for key in ("members", "simulations", "epochs", "seed")
    )
    sizes = [min(_SHARD, simulations - start) for start in range(0, simulations, _SHARD)]
    shards = {(m, s): parts / f"pairs_{m}_{s}" for m in range(members) for s in range(len(sizes))}
    missing = [key for key, path in shards.items() if not path.exists()]
    tasks = [(shards[key], chosen, roots, sizes[key[1]]) for key in missing]
    run_tasks(
        _simulate, tasks, [(seed, 1, *key) for key in missing], "Simulating" if progress else None
    )

    missing_members = [m for m in range(members) if not (parts / f"member_{m}/model.json").exists()]
    jobs = [
        ([shards[m, s] for s in range(len(sizes))], parts / f"member_{m}", epochs, device, progress)
        for m in missing_members
    ]
    run_tasks(_train_member, jobs, [(seed, 2, m) for m in missing_members], None)
    for member in range(members):
        shutil.copytree(parts / f"member_{member}", output / f"member_{member}", dirs_exist_ok=True)
    (parts / "network.json").replace(output / "network.json")
    shutil.rmtree(parts)


def _signature() -> Tensor:
    return response_signature(random_detector())


def _from_analysis(
    analysis: str | Path | Mapping[str, Any], seed: int, progress: bool
) -> tuple[Tier, Tensor, list[Tensor]]:
    """The tier, precisions and signatures of the MC in every bin."""
    with open_events(load_analysis(analysis)) as events:
        label = "Reading the MC" if progress else None
        found = require_one(
            *fit_each(dict(enumerate(events.labels)), events.rows, _describe_bin, (seed, 0), label)
        )
    roots, signatures = zip(*found, strict=True)
    return events.tier, torch.cat(roots), [row for rows in signatures for row in rows]


def _describe_bin(rows: BinRows) -> tuple[Tensor, list[Tensor]]:
    responses = [run.response(run.mc, rows.tier).thinned(_MC_ROWS) for run in rows.runs]
    roots = torch.stack([precision_root(responses) for _ in range(_ROOTS_PER_BIN)])
    return roots, [response_signature(run.mc) for run in rows.runs]


def _open_parts(output: Path, description: dict[str, Any]) -> Path:
    """The folder of unfinished work, which must come from the same request."""
    parts, text = output / "unfinished", json.dumps(description)
    if (output / "network.json").exists():
        raise InputError(f"{output} already holds a model. Remove it, or choose another folder.")
    if not (parts / "network.json").exists():
        require_absent([*output.glob("member_*"), *parts.glob("[!.]*")])
        write_whole(parts / "network.json", text.encode())
    elif (parts / "network.json").read_text("utf-8") != text:
        raise InputError(
            f"{parts} is from a training with other settings. Repeat those, or remove it."
        )
    return parts


def _simulate(path: Path, tier: Tier, roots: Tensor | None, count: int) -> None:
    if roots is None:
        experiments = -(-_EXPERIMENTS_PER_SHARD * count // _SHARD)
        roots = torch.stack([family_root(tier) for _ in range(experiments)])
    white, features = training_pairs(PrecisionSimulator(tier.name, roots), count)
    save_tensors(path, {"white": white, "features": features})


def _train_member(
    shards: list[Path], folder: Path, epochs: int, device: str, progress: bool
) -> None:
    loaded = [load_tensors(path)[0] for path in shards]
    white, features = (
        torch.cat([part.pop(key) for part in loaded]).to(device) for key in ("white", "features")
    )
    estimator = DiffusionEstimator(
        _CONFIG, white.shape[1:], features.shape[1:], support_transform(None)
    ).to(device)
    estimator.fit_scalers(white, features)
    plan = Plan(_CONFIG.batch_size, _CONFIG.learning_rate, epochs, None, 0.1, 1.0, None)
    train_estimator(estimator, white, features, plan, progress, folder.with_suffix(".checkpoint"))
    save_estimator(estimator, folder)
