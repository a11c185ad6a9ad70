"""The CPU time of reading: lists of particles against a flat tree, and many bins against few.

Usage: python benchmarks/reading.py
"""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path
from tempfile import TemporaryDirectory

import awkward as ak
import numpy as np
import pandas as pd
import uproot

from sbi_vm.amplitudes.events.event_data import open_events
from sbi_vm.amplitudes.events.requests import event_request
from sbi_vm.amplitudes.settings import load_analysis
from sbi_vm.errors import TooFewEventsError
from sbi_vm.io.tables import read_chunks
from sbi_vm.pseudodata.angle_files import to_frame
from sbi_vm.seeding import seeded
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.runs import Run

PIDS = {"electron": 11, "proton": 2212, "plus": 321, "minus": -321}
EVENTS, BASKET = 1_000_000, 50_000


def seconds(call: Callable[..., object], *arguments: object) -> float:
    """The best of three."""
    times = []
    for _ in range(3):
        start = time.process_time()
        call(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def settings(data: object, mc: object, **more: object) -> dict[str, object]:
    return {"meson": "phi", "run": [{"data": data, "mc": mc, "beam_energy": 10.6}], **more}


def as_lists(flat: pd.DataFrame) -> dict[str, ak.Array]:
    """In random order, with a photon in every other event."""
    random, size = np.random.default_rng(0), len(flat)
    columns = {"pid": np.tile(np.int32([*PIDS.values(), 22]), (size, 1))}
    for axis in ("px", "py", "pz"):
        photon = random.normal(size=size).astype(np.float32)
        columns[axis] = np.column_stack([*(flat[f"{name}_{axis}"] for name in PIDS), photon])
    order = random.random((size, 5)).argsort(1)
    there = (order < 4) | (np.arange(size) % 2 == 0)[:, None]
    return {
        name: ak.unflatten(np.take_along_axis(values, order, 1)[there], there.sum(1))
        for name, values in columns.items()
    }


def only_momenta(path: Path) -> int:
    analysis = load_analysis(settings(path, path))
    return sum(map(len, read_chunks(path, event_request(analysis, analysis.run[0], False))))


def every_bin(given: dict[str, object]) -> None:
    with open_events(load_analysis(given)) as events:
        for number in range(len(events.labels)):
            with suppress(TooFewEventsError):
                events.rows(number)


def lists_against_flat(folder: Path) -> None:
    with seeded(0):
        flat = to_frame(LabGenerator(Run(10.6), "phi").events(EVENTS)).filter(regex="_p[xyz]$")
    layouts = {
        "flat": {n: flat[n].to_numpy(np.float32) for n in flat},
        "lists": as_lists(flat.astype(np.float32)),
    }
    for name, branches in layouts.items():
        with uproot.recreate(path := folder / f"{name}.root") as file:
            tree = file.mktree("events", {n: values[:BASKET] for n, values in branches.items()})
            for start in range(BASKET, len(flat), BASKET):
                tree.extend({n: values[start : start + BASKET] for n, values in branches.items()})
        alone, whole = seconds(only_momenta, path), seconds(every_bin, settings(path, path)) / 2
        rates = len(flat) / alone, len(flat) / whole
        print("{}: momenta {:,.0f} events/s, checked and binned {:,.0f}".format(name, *rates))


def many_bins(folder: Path) -> None:
    random = np.random.default_rng(0)
    ranges = {"cos_theta": (-1, 1), "phi_decay": (-3, 3), "phi_prod": (-3, 3)}
    ranges |= {"Q2": (1.8, 2.6), "xB": (0.22, 0.3), "t": (-1.7, -0.5)}
    for bins in (250, 1000, 2000):
        for name, rows in (("data", 200 * bins), ("mc", 2000 * bins)):
            columns = {n: random.uniform(*r, rows).astype(np.float32) for n, r in ranges.items()}
            pd.DataFrame(columns).to_parquet(folder / name)
        grid = {
            "Q2": np.linspace(1.8, 2.6, 11).tolist(),
            "t": np.linspace(-1.7, -0.5, bins // 10 + 1).tolist(),
        }
        listed = [
            dict(zip(grid, cell, strict=True)) for cell in product(*map(pairwise, grid.values()))
        ]
        files = folder / "data", folder / "mc"
        times = [
            seconds(every_bin, settings(*files, **way)) for way in ({"bins": grid}, {"bin": listed})
        ]
        each = (1000 * value / bins for value in times)
        print("{} bins: {:.2f} ms each as [bins], {:.2f} as [[bin]]".format(bins, *each))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        lists_against_flat(Path(scratch))
        many_bins(Path(scratch))
