"""From users' tables of CFFs, moments, forward limits and points to checked data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm, rankdata
from sklearn.covariance import ledoit_wolf_shrinkage

from sbi_vm.errors import InputError, require_within, suggestion
from sbi_vm.gpd.data import Channel, GPDData, Noise, to_tensor
from sbi_vm.io.tables import Source, Table, read_table
from sbi_vm.simulators.gpd.flavours import CHARGE_WEIGHTED, FLAVOURS
from sbi_vm.simulators.gpd.operators import Functionals, Kind

__all__ = ["read_data", "read_kinematics", "read_points"]

_PARTS = {"ReH": Kind.REAL, "ImH": Kind.IMAGINARY, "ReE": Kind.REAL, "ImE": Kind.IMAGINARY}
_KNOWN = (
    *("xi", "xB", "t", "minus_t", "Q2", "x", "n", "value", "err", "replica"),
    *("gpd", "flavour", "combination", "ReH_ImH_cov", "ReE_ImE_cov"),
    *_PARTS,
    *(f"{name}_err" for name in _PARTS),
)
_ALIASES = {"flavor": "flavour", "x_B": "xB"}
_COMBINATIONS = {"plus": "plus", "minus": "minus", "+": "plus", "-": "minus", "−": "minus"}
_COMBINATIONS |= {gpd + sign: _COMBINATIONS[sign] for gpd in "he" for sign in "+-"}
_MAX_CORRELATED = 4000
_MOST_ROWS = 5_000_000


def _checked(
    table: Table, name: str, valid: Callable[[np.ndarray], np.ndarray], rule: str
) -> np.ndarray:
    values = table.finite(name)
    if not valid(values).all():
        raise table.error(name, np.flatnonzero(~valid(values)), rule)
    return values


def _choice(table: Table, name: str, choices: Mapping[str, str], default: str) -> list[str]:
    if name not in table:
        return [default] * len(table)
    cells = zip(table.words(name), table.frame[name].isna(), strict=True)
    words = [default.lower() if empty else word.lower().replace(" ", "") for word, empty in cells]
    for row, word in enumerate(words):
        if word not in choices:
            raise table.error(
                name, np.array([row]), suggestion(word, dict.fromkeys(choices.values()))
            )
    return [choices[word] for word in words]


def _read(source: Source, label: str) -> Table:
    table = read_table(source, _KNOWN, _ALIASES, label)
    if not len(table):
        raise InputError(f"{table.label}: the table has no rows. Add some.")
    require_within(f"rows in {table.label}", len(table), 1, _MOST_ROWS)
    return table


def _Q2(table: Table) -> np.ndarray:
    return _checked(table, "Q2", lambda v: (v > 0) & (v < 1e5), "It must be positive, in GeV².")


def _kinematics(table: Table, allow_forward: bool) -> pd.DataFrame:
    name = "xB" if "xi" not in table and "xB" in table else "xi"
    table.require(name, "Give 'xi' or 'xB'.")
    xi = _checked(
        table,
        name,
        lambda v: ((v > 0) | (allow_forward & (v == 0))) & (v < 1),
        "It must lie between 0 and 1.",
    )
    t_name = "minus_t" if "t" not in table and "minus_t" in table else "t"
    t = _checked(table, t_name, lambda v: abs(v) < 50, "It must be in GeV².")
    return pd.DataFrame(
        {"xi": xi / (2 - xi) if name == "xB" else xi, "t": 0 - abs(t), "Q2": _Q2(table)}
    )


def _labels(table: Table, flavour: str = CHARGE_WEIGHTED) -> dict[str, list[str]]:
    return {
        "gpd": _choice(table, "gpd", {"h": "H", "e": "E"}, "H"),
        "flavour": _choice(table, "flavour", {name: name for name in FLAVOURS}, flavour),
    }


def read_kinematics(source: Source) -> pd.DataFrame:
    """The columns xi, t and Q2, at which CFFs can be computed."""
    return _kinematics(_read(source, "the points"), allow_forward=False)


def read_points(source: Source, flavour: str) -> pd.DataFrame:
    """Where to report the GPD. `flavour` stands in for a missing column."""
    table = _read(source, "the points")
    x = _checked(table, "x", lambda v: abs(v) <= 1, "It must lie between −1 and 1.")
    choices = _COMBINATIONS | {"quark": "quark", "antiquark": "antiquark"}
    points = _kinematics(table, allow_forward=True).assign(
        **_labels(table, flavour), combination=_choice(table, "combination", choices, "plus")
    )
    points.insert(0, "x", x)
    return points


@dataclass(frozen=True)
class _Part:
    """One table's data, a row each, with their noise and any replicas."""

    rows: pd.DataFrame
    noise: Noise
    replicas: np.ndarray | None = None


def _with_errors(table: Table, rows: pd.DataFrame) -> _Part:
    errors = _checked(table, "err", lambda v: v > 0, "An error must be above zero.")
    return _Part(
        rows.assign(value=table.finite("value")), Noise.independent(torch.from_numpy(errors))
    )


def _moments(table: Table) -> _Part:
    n = _checked(
        table, "n", lambda v: np.isin(v, range(1, 8)), "It must be 1 to 7, for ∫x^(n−1)H dx."
    )
    rows = _kinematics(table, allow_forward=True).assign(kind=n, x=0.0, plus=n % 2 == 0)
    return _with_errors(table, rows.assign(**_labels(table)))


def _forward(table: Table) -> _Part:
    x = _checked(table, "x", lambda v: (v > 0) & (v < 1), "It must lie between 0 and 1.")
    plus = np.array(_choice(table, "combination", _COMBINATIONS, "plus")) == "plus"
    columns = {"xi": 0.0, "t": 0.0, "Q2": _Q2(table), "kind": int(Kind.VALUE), "x": x, "plus": plus}
    return _with_errors(table, pd.DataFrame(columns | _labels(table)))


def _cff_rows(table: Table, needs_errors: bool) -> pd.DataFrame:
    """A row for each filled cell, column by column, indexed by its position in the table."""
    base = _kinematics(table, allow_forward=False).assign(x=0.0, plus=True, **_labels(table))
    found = []
    for name, kind in _PARTS.items():
        error_name = f"{name}_err"
        if name not in table or (needs_errors and name[2] == "E" and error_name not in table):
            continue
        # A blank cell is a part that was not measured, unless it has an error.
        filled = np.flatnonzero(table.frame.filter([name, error_name]).notna().any(axis=1))
        rows = base.iloc[filled].assign(
            kind=int(kind), value=table.finite(name, filled), column=name
        )
        if needs_errors:
            table.require(error_name, "Give errors, or a 'replica' column.")
            rows["err"] = table.finite(error_name, filled)
            if (rows["err"] <= 0).any():
                raise table.error(
                    error_name, filled[rows["err"] <= 0], "An error must be above zero."
                )
        found.append(rows.assign(gpd="E") if name[2] == "E" else rows)
    if not sum(map(len, found)):
        table.require("ReH", "Give 'ReH', 'ImH' or both.")
        raise InputError(f"{table.label}: columns 'ReH' and 'ImH' are empty. Fill in either.")
    return pd.concat(found)


def _paired_noise(table: Table, rows: pd.DataFrame) -> Noise:
    """Independent errors, but for the covariance of Re and Im where a column gives it."""
    errors, alone = to_tensor(rows["err"]), np.ones(len(rows), bool)
    numbers = rows.assign(number=range(len(rows))).pivot(columns="column", values="number")
    batches = []
    for gpd in "HE":
        name, columns = f"Re{gpd}_Im{gpd}_cov", [f"Re{gpd}", f"Im{gpd}"]
        if name in table and set(columns) <= set(numbers):
            both = numbers[columns].dropna()
            pairs = to_tensor(both).long()
            blocks = torch.diag_embed(errors[pairs] ** 2)
            blocks[:, 0, 1] = blocks[:, 1, 0] = torch.from_numpy(
                table.finite(name, both.index.to_numpy())
            )
            if (singular := (blocks.det() <= 0).numpy()).any():
                problem = "It must be smaller than the product of the two errors."
                raise table.error(name, both.index.to_numpy()[singular], problem)
            batches.append((pairs, blocks))
            alone[pairs.flatten()] = False
    single = torch.from_numpy(np.flatnonzero(alone))[:, None]
    return Noise(
        [batch for batch in (*batches, (single, errors[single, None] ** 2)) if len(batch[0])]
    )


def _one_block(covariance: np.ndarray) -> Noise:
    return Noise([(torch.arange(len(covariance))[None], torch.tensor(covariance).double()[None])])


def _from_replicas(table: Table, rows: pd.DataFrame) -> _Part:
    """Medians, 68% widths and rank correlations, which a few wild replicas cannot spoil.

    The correlations are shrunk, since there are seldom more replicas than data.
    """
    keys = [name for name in rows.columns if name != "value"]
    rows = rows.assign(replica=np.array(table.words("replica"))[rows.index])
    if (repeated := rows.duplicated([*keys, "replica"])).any():
        raise table.error("replica", rows.index[repeated].to_numpy(), "It has this point twice.")
    wide = rows.pivot(index=keys, columns="replica", values="value")
    if wide.isna().any(axis=None) or wide.shape[1] < 10 or len(wide) > _MAX_CORRELATED:
        raise InputError(
            f"{table.label}: column 'replica' needs at least 10 replicas, each at the same points, "
            f"with at most {_MAX_CORRELATED} values. Complete or thin the table."
        )
    replicas = wide.to_numpy().T
    low, median, high = np.quantile(replicas, norm.cdf([-1, 0, 1]), axis=0)
    if not (high > low).all():
        raise InputError(
            f"{table.label}: the replicas do not differ at some point. Give errors instead."
        )
    scores = norm.ppf(rankdata(replicas, axis=0) / (len(replicas) + 1))
    shrinkage = max(float(ledoit_wolf_shrinkage(scores)), 1 / len(replicas))
    correlation = (1 - shrinkage) * np.atleast_2d(np.corrcoef(scores.T)) + shrinkage * np.eye(
        len(wide)
    )
    covariance = correlation * np.outer(high - low, high - low) / 4
    return _Part(
        wide.index.to_frame(index=False).assign(value=median), _one_block(covariance), replicas
    )


def _cffs(table: Table, covariance: np.ndarray | None) -> _Part:
    rows = _cff_rows(table, needs_errors=covariance is None and "replica" not in table)
    if covariance is not None:
        square = covariance.shape == (len(rows), len(rows)) and np.allclose(
            covariance, covariance.T
        )
        if not square or np.linalg.eigvalsh(covariance)[0] <= 0:
            raise InputError(
                f"{table.label}: its covariance must be a symmetric, positive definite matrix of "
                f"size {len(rows)}, over all ReH and then all ImH."
            )
        return _Part(rows, _one_block(covariance))
    return (
        _from_replicas(table, rows)
        if "replica" in table
        else _Part(rows, _paired_noise(table, rows))
    )


def read_data(
    cff: Source | None,
    moments: Source | None = None,
    forward: Source | None = None,
    covariance: np.ndarray | None = None,
) -> GPDData:
    """All the tables as one set of data. Different tables are independent."""
    parts = [] if cff is None else [_cffs(_read(cff, "the CFFs"), covariance)]
    parts += [] if moments is None else [_moments(_read(moments, "the moments"))]
    parts += [] if forward is None else [_forward(_read(forward, "the forward limits"))]
    if not parts:
        raise InputError("There are no data. Give a table of CFFs, moments or forward limits.")
    rows = pd.concat([part.rows for part in parts])
    starts = np.cumsum([0, *(len(part.rows) for part in parts)])
    noise = Noise(
        [
            (r + int(start), b)
            for part, start in zip(parts, starts, strict=False)
            for r, b in part.noise.batches
        ]
    )
    replicas = None
    if (own := parts[0].replicas) is not None:
        replicas = torch.tensor(
            np.pad(own, [(0, 0), (0, len(rows) - own.shape[1])], constant_values=np.nan)
        )
    index, channels = pd.MultiIndex.from_frame(rows[["gpd", "flavour", "plus"]]).factorize()
    kind, x, xi, t, Q2, values = to_tensor(rows[["kind", "x", "xi", "t", "Q2", "value"]]).T
    return GPDData(
        Functionals(kind.long(), x, xi, t, Q2),
        values,
        noise,
        tuple(Channel(gpd, flavour, bool(plus)) for gpd, flavour, plus in channels),
        torch.tensor(index),
        replicas,
    )
