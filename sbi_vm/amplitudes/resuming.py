"""What the finished bins of a killed fit depend on."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from sbi_vm.amplitudes.settings import Analysis
from sbi_vm.io.checkpoints import Checkpoints
from sbi_vm.io.sources import expand, files_of, paths_of, split_tree

__all__ = ["fit_checkpoints"]


def fit_checkpoints(folder: str | Path, analysis: Analysis, options: object) -> Checkpoints:
    """They hold only for these settings and options, and while no file has changed."""
    given = (files for run in analysis.run for files in (run.data, run.mc, run.background))
    sources = [one for files in given if files is not None for one in expand(files)]
    settings = analysis.model_dump_json(
        exclude={"run": {"__all__": {"data", "mc", "background"}}, "variation": True}
    )
    inputs = version("sbi-vm"), version("pdg"), settings, list(map(_state, sources)), options
    return Checkpoints(Path(folder)).within(inputs)


def _state(source: Any) -> object:
    if hasattr(source, "columns"):
        return source
    trees = [split_tree(path)[1] for path in paths_of(source)]
    return trees, [
        f"{f.resolve()} {f.stat().st_size} {f.stat().st_mtime_ns}" for f in files_of(source)
    ]
