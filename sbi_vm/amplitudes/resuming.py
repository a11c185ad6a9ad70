"""What the finished bins of a killed fit depend on."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from sbi_vm.amplitudes.settings import Analysis
from sbi_vm.io.checkpoints import Checkpoints
from sbi_vm.io.root import split_tree
from sbi_vm.io.tables import expand

__all__ = ["fit_checkpoints"]


def fit_checkpoints(folder: str | Path, analysis: Analysis, options: object) -> Checkpoints:
    """They hold only for these settings and options, and while no file has changed."""
    sources = [one for run in analysis.run for files in (run.data, run.mc) for one in expand(files)]
    settings = analysis.model_dump_json(
        exclude={"run": {"__all__": {"data", "mc"}}, "variation": True}
    )
    inputs = version("sbi-vm"), settings, list(map(_state, sources)), options
    return Checkpoints(Path(folder)).within(inputs)


def _state(source: Any) -> object:
    if hasattr(source, "columns"):
        return source
    file, tree = split_tree(Path(source))
    return f"{file.resolve()} {tree} {file.stat().st_size} {file.stat().st_mtime_ns}"
