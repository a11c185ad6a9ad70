"""The contents of `analysis.toml`. Nothing heavy is imported, so that mistakes show at once."""

import json
import math
import tomllib
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    model_validator,
)

from sbi_vm.amplitudes.bin_tree import bin_tree
from sbi_vm.amplitudes.column_names import KNOWN_COLUMNS, LISTS, entries, mapping_of
from sbi_vm.errors import MOST_BINS, InputError, suggestion
from sbi_vm.io.expressions import Expression
from sbi_vm.io.sources import Friends, label_of

__all__ = [
    "Analysis",
    "Edges",
    "GeneratedSettings",
    "MesonName",
    "Method",
    "PriorName",
    "RunSettings",
    "TierName",
    "Variation",
    "load_analysis",
]

MesonName = Literal["phi", "rho0", "omega", "kstar"]
Method = Literal["auto", "exact", "ddpm", "ml"]
PriorName = Literal["physical", "hierarchical", "isotropic", "box"]
TierName = Literal["unpolarized", "longitudinal", "full"]
Edges = dict[str, tuple[float, float]]

_MOST_RUNS, _MOST_VARIATIONS = 100, 200
_ROLES = ("data", "mc", "background")
_SIGNS = {"+": 1, "-": -1, "0": 0}


def _rising(edges: Sequence[float]) -> Sequence[float]:
    if len(edges) < 2 or not all(low < high for low, high in pairwise(edges)):
        raise ValueError("must be two or more rising numbers")
    return edges


def _source(source: Any) -> Any:
    if hasattr(source, "columns"):
        return source
    return list(map(_table, source)) if isinstance(source, list) and source else _table(source)


def _table(entry: Any) -> Any:
    if isinstance(entry, str | Path | Friends) and "\0" not in str(entry):
        return entry
    if isinstance(entry, Mapping) and entry.keys() == {"file", "friends"}:
        friends = entry["friends"] if isinstance(entry["friends"], list) else [entry["friends"]]
        if all(isinstance(name, str | Path) for name in (entry["file"], *friends)):
            return Friends(Path(entry["file"]), tuple(map(Path, friends)))
    raise ValueError(
        "must be a file's name, a pattern such as 'run*.root:tree', { file = …, friends = […] }, "
        "or a list of those"
    )


def _parsed(text: str) -> str:
    for name in Expression(text).columns:
        if (array := name.partition("[")[0]) != name and array in set(KNOWN_COLUMNS) - set(LISTS):
            raise ValueError(
                f"holds '{name}', but '{array}' is one number for each event. To take it from a "
                f'list, put "{name}" = "{array}" under [columns]'
            )
    return text


def _mappable(columns: dict[str, str]) -> dict[str, str]:
    entries(columns)
    return columns


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("names a particle twice")
    return names


_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Polarization = Annotated[float, Field(ge=-1, le=1)]
_RelativeError = Annotated[float, Field(ge=0, le=0.1)]
_Range = Annotated[tuple[float, float], AfterValidator(_rising)]
_Point = dict[Literal["Q2", "xB", "minus_t"], _Positive]
_Source = Annotated[Any, AfterValidator(_source)]
_Background = Annotated[_Source, PlainSerializer(label_of)]
_Particle = Literal["electron", "proton", "plus", "minus", "zero"]
_Formula = Annotated[str, AfterValidator(_parsed)]
_Cuts = Annotated[list[_Formula], BeforeValidator(lambda c: [c] if isinstance(c, str) else c)]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class GeneratedSettings(_Settings):
    """How the MC was generated: `events` physical events within these ranges and cuts."""

    events: _Positive
    Q2: _Range
    xB: _Range
    minus_t: _Range
    cuts: _Cuts = []
    density: _Formula = "1"
    density_mean: _Positive | None = None


class RunSettings(_Settings):
    """`data`, `mc` and `background` are paths, patterns, lists of them, or DataFrames."""

    data: _Source
    mc: _Source
    background: _Background | None = None
    beam_energy: _Positive
    beam_polarization: _Polarization = 0.0
    luminosity: _Positive | None = None
    target: Literal["unpolarized", "longitudinal", "transverse"] = "unpolarized"
    target_polarization: _Polarization = 0.0
    target_axis: Literal["beam", "photon"] = "beam"
    spin_azimuth_degrees: float | None = None
    dilution: Annotated[float, Field(gt=0, le=1)] = 1.0
    state_luminosity: dict[str, _Positive] = {}
    luminosity_error: Annotated[float, Field(ge=0, le=0.3)] = 0.0
    beam_polarization_error: _RelativeError = 0.0
    target_polarization_error: _RelativeError = 0.0
    dilution_error: _RelativeError = 0.0
    cuts: _Cuts = []
    generated: GeneratedSettings | None = None

    @property
    def states(self) -> dict[tuple[int, int], float]:
        """`state_luminosity` by helicity and spin."""
        return {
            (_SIGNS[key[0]], _SIGNS[key[1:] or "0"]): value
            for key, value in self.state_luminosity.items()
        }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.target != "unpolarized" and not self.target_polarization:
            raise ValueError(f"a {self.target} target needs 'target_polarization'")
        if self.target == "unpolarized" and self.target_polarization:
            raise ValueError(
                "'target_polarization' needs 'target', set to 'longitudinal' or 'transverse'"
            )
        if self.luminosity_error and self.luminosity is None:
            raise ValueError("'luminosity_error' needs 'luminosity'")
        length, example = (1, "+") if self.target == "unpolarized" else (2, "+-")
        if any(len(key) != length or set(key) - set(_SIGNS) for key in self.state_luminosity):
            raise ValueError(
                f"the keys of 'state_luminosity' must be like \"{example}\": +, - or 0 for the "
                "helicity, and then for the spin if the target is polarized"
            )
        return self


class Variation(_Settings):
    """What one systematic variation replaces. Its files are listed for each run."""

    name: str
    source: str | None = None
    cuts: _Cuts | None = None
    data: list[_Source] | None = None
    mc: list[_Source] | None = None
    background: list[_Background] | None = None
    data_weight: _Formula | None = None
    mc_weight: _Formula | None = None


class Analysis(_Settings):
    meson: MesonName
    run: list[RunSettings] = Field(min_length=1, max_length=_MOST_RUNS)
    bins: dict[str, Annotated[list[float], AfterValidator(_rising)]] = {}
    bin: list[dict[str, _Range]] = []
    variation: list[Variation] = Field(default=[], max_length=_MOST_VARIATIONS)
    columns: Annotated[dict[str, str], AfterValidator(_mappable)] = {}
    ignore_columns: list[str] = []
    final_state: Annotated[list[_Particle], AfterValidator(_distinct)] = ["proton", "plus", "minus"]
    cuts: _Cuts = []
    mass_window: _Range | None = None
    data_weight: _Formula | None = None
    mc_weight: _Formula | None = None
    lepton: Literal["electron", "muon"] = "electron"
    branching_ratio: Annotated[float, Field(gt=0, le=1)] | None = None
    angle_unit: Literal["radians", "degrees"] = "radians"
    momentum_unit: Literal["GeV", "MeV"] = "GeV"
    helicity_coding: Literal["-1/+1", "0/1"] = "-1/+1"
    missing_values: list[float] = []
    phi_convention: Literal["schilling-wolf", "trento"] = "schilling-wolf"
    sign_convention: Literal["paper", "opposite"] = "paper"
    gauge: Literal["principal", "im_U11", "im_T00_flip"] = "principal"
    prior: PriorName = "physical"
    threshold_envelope: bool = False
    quote_at: Literal["mean", "centre"] | list[_Point] = "mean"
    s_wave: bool = False
    bootstrap: Annotated[int, Field(ge=0, le=10_000)] = 0
    reference_epsilon: Annotated[float, Field(gt=0, lt=1)] | None = None
    _nominal: "Analysis | None" = None

    @property
    def absolute(self) -> bool:
        """Whether the luminosities, and so the cross sections, are known."""
        return self.run[0].luminosity is not None

    @property
    def edges(self) -> list[Edges]:
        """Each bin's ranges, from either way of giving them."""
        cells = product(*map(pairwise, self.bins.values()))
        return self.bin or [dict(zip(self.bins, cell, strict=True)) for cell in cells]

    @property
    def bin_names(self) -> list[str]:
        return list(self.bin[0] if self.bin else self.bins)

    @property
    def mapping(self) -> dict[str, str]:
        """[columns] as theirs → ours."""
        return mapping_of(entries(self.columns))

    @property
    def tables(self) -> list[tuple[str, str, Any]]:
        """The role, the owner and the source of all tables, of every variation too."""
        whole = self._nominal or self
        owners = [(f"run {n}", run) for n, run in enumerate(whole.run, 1)]
        found = [(role, whose, getattr(run, role)) for whose, run in owners for role in _ROLES]
        for variation, role in product(whole.variation, _ROLES):
            found += [(role, f"'{variation.name}'", s) for s in getattr(variation, role) or ()]
        return [table for table in found if table[2] is not None]

    @property
    def formulas(self) -> list[str]:
        """The cuts and weights at the top, and those of every variation."""
        whole = self._nominal or self
        owners: list[Analysis | Variation] = [self, whole, *whole.variation]
        return [t for s in owners for t in (*(s.cuts or ()), s.data_weight, s.mc_weight) if t]

    def varied(self, variation: Variation) -> "Analysis":
        changes = {key: value for key, value in variation if value is not None}
        runs = [
            run.model_copy(update={key: changes[key][i] for key in _ROLES if key in changes})
            for i, run in enumerate(self.run)
        ]
        shared = {key: value for key, value in changes.items() if key in Analysis.model_fields}
        varied = self.model_copy(update={**shared, "run": runs, "variation": []})
        varied._nominal = self
        return varied

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({run.luminosity is None for run in self.run}) > 1:
            raise ValueError("give 'luminosity' for every run, or for none")
        if self.bins and self.bin:
            raise ValueError("give either [bins] or [[bin]] tables, not both")
        if max(len(self.bin), math.prod(len(e) - 1 for e in self.bins.values())) > MOST_BINS:
            raise ValueError(f"there are over {MOST_BINS} bins; split the analysis")
        if len({frozenset(ranges) for ranges in self.bin}) > 1:
            raise ValueError("every [[bin]] must name the same columns")
        if self.bin:
            bin_tree(self.bin)
        if isinstance(self.quote_at, list) and len(self.quote_at) != len(self.edges):
            raise ValueError(f"'quote_at' must list a point for each of the {len(self.edges)} bins")
        if self.bootstrap in range(1, 10):
            raise ValueError("'bootstrap' must be 0, for Hessian errors, or at least 10")
        if len({variation.name for variation in self.variation}) < len(self.variation):
            raise ValueError("every [[variation]] needs a name of its own")
        for variation in self.variation:
            lists = (getattr(variation, role) for role in _ROLES)
            if any(files is not None and len(files) != len(self.run) for files in lists):
                raise ValueError(f"variation '{variation.name}' must list one file for each run")
        owners: list[Analysis | Variation] = [self, *self.variation]
        for formula in (t for s in owners for t in (s.data_weight, s.mc_weight) if t):
            for name in Expression(formula).columns:
                if self.mapping.get(name, name).lower() == "weight":
                    raise ValueError(
                        f"the weight '{formula}' multiplies the files' own, so it would count "
                        f"'{name}' twice; leave that column out of the formula"
                    )
        return self


def load_analysis(
    source: str | Path | Mapping[str, Any], prior: PriorName | None = None
) -> Analysis:
    """Read and check the settings. Paths in a file are relative to that file."""
    label, folder = "the settings", Path()
    if not isinstance(source, Mapping):
        label, folder = str(source), Path(source).parent
        try:
            encoding = json.detect_encoding(Path(source).read_bytes())
            source = tomllib.loads(Path(source).read_text(encoding))
        except OSError as error:
            raise InputError(f"{label}: {error.strerror}. Check the path.") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{label}: not valid TOML in UTF-8: {error}.") from error
    try:
        analysis = Analysis.model_validate({**source, **({"prior": prior} if prior else {})})
    except ValidationError as error:
        # A mistyped key also leaves the right one missing, so report it first.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{label}: {_explain(first)}") from None

    def located(source: Any) -> Any:
        if isinstance(source, list):
            return [located(entry) for entry in source]
        if isinstance(source, Friends):
            return Friends(folder / source.file, tuple(folder / f for f in source.friends))
        return folder / source if isinstance(source, str | Path) else source

    tables = {
        key: [t.model_copy(update={r: located(getattr(t, r)) for r in _ROLES}) for t in group]
        for key, group in (("run", analysis.run), ("variation", analysis.variation))
    }
    return analysis.model_copy(update=tables)


def _explain(problem: Mapping[str, Any]) -> str:
    keys, place, table = problem["loc"], "", ""
    if len(keys) > 1 and keys[0] in ("run", "variation", "bin"):
        table, keys, place = keys[0], keys[2:], f" in [[{keys[0]}]] number {keys[1] + 1}"
    key = ".".join(part for part in keys if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        homes: dict[str, type[BaseModel]] = {
            "": Analysis,
            "run": RunSettings,
            "variation": Variation,
        }
        here = GeneratedSettings if len(keys) > 1 else homes[table]
        if table == "run" and key in Analysis.model_fields:
            return f"key '{key}'{place} belongs at the top of the file."
        if not table and key in RunSettings.model_fields:
            return f"key '{key}' belongs in a [[run]] table."
        return f"unknown key '{key}'{place}. {suggestion(keys[-1], here.model_fields)}"
    if problem["type"] == "missing":
        return f"key '{key}' is missing{place}. Add it."
    if problem["type"] == "value_error":
        error = problem["ctx"]["error"]
        text = f"key '{key}'{place} {error}" if key else f"{error}{place}"
        return text if text.endswith((".", "?")) else f"{text}."
    if key in ("run", "variation", "bin") and not table:
        if problem["type"] == "too_long":
            return f"there are over {problem['ctx']['max_length']} [[{key}]] tables."
        return f"give one or more [[{key}]] tables, with double brackets."
    return f"key '{key}'{place} is {problem['input']!r}. {problem['msg']}."
