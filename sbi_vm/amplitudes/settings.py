"""The contents of `analysis.toml`. Nothing heavy is imported, so that mistakes show at once."""

import tomllib
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from sbi_vm.errors import InputError, suggestion

__all__ = [
    "Analysis",
    "MesonName",
    "Method",
    "PriorName",
    "RunSettings",
    "TierName",
    "load_analysis",
]

MesonName = Literal["phi", "rho0", "kstar"]
Method = Literal["auto", "exact"]
PriorName = Literal["hierarchical", "isotropic", "box"]
TierName = Literal["unpolarized", "longitudinal", "full"]

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Polarization = Annotated[float, Field(ge=-1, le=1)]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class RunSettings(_Settings):
    """`data` and `mc` are paths or DataFrames."""

    data: Any
    mc: Any
    beam_energy: _Positive
    beam_polarization: _Polarization = 0.0
    luminosity: _Positive | None = None
    target: Literal["unpolarized", "longitudinal", "transverse"] = "unpolarized"
    target_polarization: _Polarization = 0.0
    target_axis: Literal["beam", "photon"] = "beam"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("data", "mc"):
            source = getattr(self, key)
            if not (isinstance(source, str | Path) or hasattr(source, "columns")):
                raise ValueError(f"'{key}' must be the name of one file")
        if self.target != "unpolarized" and not self.target_polarization:
            raise ValueError(f"a {self.target} target needs 'target_polarization'")
        if self.target == "unpolarized" and self.target_polarization:
            raise ValueError(
                "'target_polarization' needs 'target', set to 'longitudinal' or 'transverse'"
            )
        return self


class Analysis(_Settings):
    meson: MesonName
    run: list[RunSettings] = Field(min_length=1)
    bins: dict[str, list[float]] = {}
    columns: dict[str, str] = {}
    phi_convention: Literal["schilling-wolf", "trento"] = "schilling-wolf"
    sign_convention: Literal["paper", "opposite"] = "paper"
    gauge: Literal["principal", "im_U11", "im_T00_flip"] = "principal"
    prior: PriorName = "hierarchical"
    threshold_envelope: bool = False
    reference_epsilon: Annotated[float, Field(gt=0, lt=1)] | None = None

    @property
    def absolute(self) -> bool:
        """Whether the luminosities, and so the cross sections, are known."""
        return self.run[0].luminosity is not None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, edges in self.bins.items():
            if len(edges) < 2 or not all(low < high for low, high in pairwise(edges)):
                raise ValueError(f"the edges of bins.{name} must be two or more rising numbers")
        if len({run.luminosity is None for run in self.run}) > 1:
            raise ValueError("give 'luminosity' for every run, or for none")
        return self


def load_analysis(
    source: str | Path | Mapping[str, Any], prior: PriorName | None = None
) -> Analysis:
    """Read and check the settings. Paths in a file are relative to that file."""
    label, folder = "the settings", Path()
    if not isinstance(source, Mapping):
        label, folder = str(source), Path(source).parent
        try:
            source = tomllib.loads(Path(source).read_text("utf-8-sig"))
        except OSError as error:
            raise InputError(f"{label}: {error.strerror}. Check the path.") from error
        except ValueError as error:
            raise InputError(f"{label}: not valid TOML in UTF-8: {error}.") from error
    try:
        analysis = Analysis.model_validate({**source, **({"prior": prior} if prior else {})})
    except ValidationError as error:
        # A mistyped key also leaves the right one missing, so report it first.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{label}: {_explain(first)}") from None

    def located(run: RunSettings) -> RunSettings:
        paths = {key: value for key, value in run if key in ("data", "mc")}
        update = {key: folder / path for key, path in paths.items() if isinstance(path, str | Path)}
        return run.model_copy(update=update)

    return analysis.model_copy(update={"run": [located(run) for run in analysis.run]})


def _explain(problem: Mapping[str, Any]) -> str:
    keys, place = problem["loc"], ""
    in_run = len(keys) > 1 and keys[0] == "run"
    if in_run:
        keys, place = keys[2:], f" in [[run]] number {keys[1] + 1}"
    key = ".".join(part for part in keys if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        here, there = (RunSettings, Analysis) if in_run else (Analysis, RunSettings)
        if key in there.model_fields:
            home = "at the top of the file" if in_run else "in a [[run]] table"
            return f"key '{key}'{place} belongs {home}."
        return f"unknown key '{key}'{place}. {suggestion(key, here.model_fields)}"
    if problem["type"] == "missing":
        return f"key '{key}' is missing{place}. Add it."
    if problem["type"] == "value_error":
        return f"{problem['ctx']['error']}{place}."
    if key == "run" and not in_run:
        return "give one or more [[run]] tables, with double brackets."
    return f"key '{key}'{place} is {problem['input']!r}. {problem['msg']}."
