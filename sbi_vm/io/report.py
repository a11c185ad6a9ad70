"""Self-contained HTML reports."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from jinja2 import Environment

from sbi_vm.parallel import run_tasks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Check", "Section", "write_report"]


@dataclass(frozen=True)
class Check:
    """A verdict in plain words."""

    name: str
    passed: bool
    message: str


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    checks: Sequence[Check] = ()
    figure: "Figure | None" = None
    table: pd.DataFrame | None = None
    folded: bool = False
    notes: Sequence[str] = ()


def _png(figure: "Figure") -> str:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return base64.b64encode(buffer.getvalue()).decode()


def write_report(path: Path, title: str, sections: Sequence[Section]) -> None:
    """Every string is escaped, so that text from users' files stays text."""
    environment = Environment(autoescape=True, trim_blocks=True)
    drawn = {n: (section.figure,) for n, section in enumerate(sections) if section.figure}
    images = dict(
        zip(drawn, run_tasks(_png, drawn.values(), [(0,)] * len(drawn), None), strict=True)
    )
    template = environment.from_string(
        files("sbi_vm").joinpath("data/report.html").read_text("utf-8")
    )
    path.write_text(template.render(title=title, sections=sections, images=images), "utf-8")
