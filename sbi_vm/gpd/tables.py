"""From users' tables of CFFs, moments, forward limits and points to checked data."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm

from sbi_vm.errors import InputError
from sbi_vm.gpd.columns import (
    CFFS,
    KINEMATICS,
    LABELS,
    checked,
    choice,
    kinematics,
    labels,
    read_columns,
    scale,
    unused_note,
)
from sbi_vm.gpd.correlated import Errors, from_covariance, from_replicas
from sbi_vm.gpd.data import GPDS, Channel, DataSet, GPDData, Noise, to_tensor
from sbi_vm.io.tables import Source, Table
from sbi_vm.simulators.gpd.operators import Functionals, Kind

__all__ = ["read_data", "read_data_with_notes", "read_kinematics", "read_points"]

_DATASET = ("dataset", "norm")
_MEASURED = (*KINEMATICS, *LABELS, *_DATASET, "value", "err")
_CFF_ERRORS = (*(f"{name}_err" for name in CFFS), *(f"Re{gpd}_Im{gpd}_cov" for gpd in GPDS))
_COMBINATIONS = {"plus": "plus", "minus": "minus", "+": "plus", "-": "minus"}
_COMBINATIONS |= {gpd.lower() + sign: _COMBINATIONS[sign] for gpd in GPDS for sign in "+-"}
_MAX_CORRELATED = 4000
_SMALLEST_XI = 1e-10
_ABOVE_ZERO = "An error must be above zero."


def read_kinematics(source: Source, lowest_Q2: float = 0.0) -> pd.DataFrame:
    """The columns xi, t and Q2, at which CFFs can be computed. `attrs["notes"]` names the rest."""
    table = read_columns(source, "the points", KINEMATICS)
    points = kinematics(table, allow_forward=False)
    rule = f"The model does not hold below {lowest_Q2:g} GeV²: remove such rows."
    checked(table, "Q2", lambda v: v >= lowest_Q2, rule)
    rule = f"The integrals are not accurate below {_SMALLEST_XI:g}: remove such rows."
    checked(table, "xi" if "xi" in table else "xB", lambda v: v >= _SMALLEST_XI, rule)
    points.attrs["notes"] = unused_note(table)
    return points


def read_points(source: Source, flavour: str) -> pd.DataFrame:
    """Where to report the GPD. `flavour` stands in for a missing column."""
    table = read_columns(source, "the points", ("x", *KINEMATICS, *LABELS, "combination"))
    x = checked(table, "x", lambda v: abs(v) <= 1, "It must lie between −1 and 1.")
    choices = _COMBINATIONS | {"quark": "quark", "antiquark": "antiquark"}
    points = kinematics(table, allow_forward=True).assign(
        **labels(table, flavour), combination=choice(table, "combination", choices, "plus")
    )
    points.insert(0, "x", x)
    points.attrs["notes"] = unused_note(table)
    return points


@dataclass(frozen=True)
class _Part:
    """One table's data, a row each, with their errors and any replicas."""

    table: Table
    rows: pd.DataFrame
    errors: Errors
    replicas: np.ndarray | None = None


def _datasets(table: Table, default: str) -> dict[str, np.ndarray]:
    """Each row's data set, which is by default its whole table, and its normalization's error."""
    names, errors = np.full(len(table), default, object), np.zeros(len(table))
    if "dataset" in table:
        words = [" ".join(word.split()) for word in table.words("dataset")]
        names = np.where(table.frame["dataset"].isna(), names, words)
    if "norm" in table:
        filled = np.flatnonzero(table.frame["norm"].notna())
        errors[filled] = table.finite("norm", filled)
        if (wrong := (errors < 0) | (errors >= 1)).any():
            rule = "It is the normalization's relative error: give 0.05 for 5%."
            raise table.error("norm", np.flatnonzero(wrong), rule)
    return {"dataset": names, "norm": errors}


def _with_errors(table: Table, rows: pd.DataFrame, name: str) -> _Part:
    errors = torch.from_numpy(checked(table, "err", lambda v: v > 0, _ABOVE_ZERO))
    rows = rows.assign(value=table.finite("value"), **_datasets(table, name))
    return _Part(table, rows, Errors.pointwise(Noise.independent(errors)))


def _moments(source: Source) -> _Part:
    table = read_columns(source, "the moments", ("n", *_MEASURED))
    n = checked(
        table, "n", lambda v: np.isin(v, range(1, 8)), "It must be 1 to 7, for ∫x^(n−1)H dx."
    )
    rows = kinematics(table, allow_forward=True).assign(kind=n, x=0.0, **labels(table))
    plus = [Channel.of_moment(*row).plus for row in rows[[*LABELS, "kind"]].to_numpy()]
    return _with_errors(table, rows.assign(plus=plus), "moments")


def _forward(source: Source) -> _Part:
    table = read_columns(source, "the forward limits", ("x", "combination", *_MEASURED))
    for name in ("xi", "xB", "t", "minus_t"):
        if name in table:
            checked(table, name, lambda v: v == 0, "A forward limit is at ξ = t = 0.")
    x = checked(table, "x", lambda v: (v > 0) & (v < 1), "It must lie between 0 and 1.")
    plus = np.array(choice(table, "combination", _COMBINATIONS, "plus")) == "plus"
    columns = {"xi": 0.0, "t": 0.0, "Q2": scale(table), "kind": int(Kind.VALUE), "x": x}
    rows = pd.DataFrame(columns | labels(table)).assign(plus=plus)
    return _with_errors(table, rows, "forward limits")


def _cff_rows(table: Table, names: list[str], needs_errors: bool) -> pd.DataFrame:
    """A row for each filled cell, column by column, indexed by its position in the table."""
    base = kinematics(table, allow_forward=False).assign(
        x=0.0, plus=True, **labels(table), **_datasets(table, "CFFs")
    )
    found = []
    for name in names:
        error_name, kind = f"{name}_err", Kind.REAL if name[:2] == "Re" else Kind.IMAGINARY
        table.require(name, f"Add it, or remove '{error_name}'.")
        # A blank cell is a part that was not measured, unless it has an error.
        filled = np.flatnonzero(table.frame.filter([name, error_name]).notna().any(axis=1))
        rows = base.iloc[filled].assign(
            kind=int(kind), value=table.finite(name, filled), column=name
        )
        if needs_errors:
            table.require(error_name, "Give errors, or a 'replica' column.")
            rows["err"] = table.finite(error_name, filled)
            if (rows["err"] <= 0).any():
                raise table.error(error_name, filled[rows["err"] <= 0], _ABOVE_ZERO)
        found.append(rows if name[2:] == "H" else rows.assign(gpd=name[2:]))
    if not sum(map(len, found)):
        table.require("ReH", "Give 'ReH', 'ImH' or both, or another CFF with its errors.")
        raise InputError(f"{table.label}: columns 'ReH' and 'ImH' are empty. Fill in either.")
    return pd.concat(found)


def _paired_noise(table: Table, rows: pd.DataFrame) -> Noise:
    """Independent errors, but for the covariance of Re and Im where a column gives it."""
    errors, alone = to_tensor(rows["err"]), np.ones(len(rows), bool)
    numbers = rows.assign(number=range(len(rows))).pivot(columns="column", values="number")
    batches = []
    for gpd in GPDS:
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


def _from_replicas(table: Table, rows: pd.DataFrame) -> _Part:
    """The medians, with half of each central 68% interval as the error."""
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
    rows = wide.index.to_frame(index=False).assign(value=median)
    return _Part(table, rows, from_replicas(replicas, (high - low) / 2), replicas)


def _with_covariance(table: Table, rows: pd.DataFrame, covariance: np.ndarray) -> _Part:
    matrix = torch.tensor(np.array(covariance, float))
    square = matrix.shape == (len(rows), len(rows)) and torch.allclose(matrix, matrix.T)
    if not square or torch.linalg.cholesky_ex(matrix).info:
        raise InputError(
            f"{table.label}: its covariance must be a symmetric, positive definite matrix of "
            f"size {len(rows)}, over all {', then all '.join(rows['column'].unique())}."
        )
    return _Part(table, rows, from_covariance(matrix))


def _cffs(source: Source, covariance: np.ndarray | None) -> _Part:
    known = (*KINEMATICS, *CFFS, *_CFF_ERRORS, *LABELS, *_DATASET, "replica")
    table = read_columns(source, "the CFFs", known)
    needs_errors = covariance is None and "replica" not in table
    # A table from `gpd_cff` has all eight CFFs. Those of H are data, and the others if they have
    # errors, or a place in the covariance.
    names = [name for name in CFFS if name in table or f"{name}_err" in table]
    if needs_errors:
        names = [name for name in names if name[2:] == "H" or f"{name}_err" in table]
    elif covariance is not None:
        filled = table.frame.filter(names).count().cumsum()
        names = names[: max(1, int((filled < len(covariance)).sum()) + 1)]
    rows = _cff_rows(table, names, needs_errors)
    read = {*names, *(_CFF_ERRORS if needs_errors else ["replica"] * (covariance is None))}
    table.frame.attrs["unused"] += [
        name for name in (*CFFS, *_CFF_ERRORS, "replica") if name in table and name not in read
    ]
    if covariance is not None:
        return _with_covariance(table, rows, covariance)
    if "replica" in table:
        return _from_replicas(table, rows)
    return _Part(table, rows, Errors.pointwise(_paired_noise(table, rows)))


def _joined(parts: list[_Part]) -> GPDData:
    rows = pd.concat([part.rows.assign(table=part.table.label) for part in parts])
    norms = rows.groupby("dataset", sort=False)["norm"]
    if (mixed := rows[norms.transform("nunique") > 1]).size:
        raise InputError(
            f"{mixed['table'].iloc[-1]}: column 'norm' differs within the data set "
            f"'{mixed['dataset'].iloc[-1]}'. Give each normalization its own name in 'dataset'."
        )
    replicas = None
    if (own := parts[0].replicas) is not None:
        replicas = torch.tensor(
            np.pad(own, [(0, 0), (0, len(rows) - own.shape[1])], constant_values=np.nan)
        )
    index, channels = pd.MultiIndex.from_frame(rows[["gpd", "flavour", "plus"]]).factorize()
    kind, x, xi, t, Q2, values = to_tensor(rows[["kind", "x", "xi", "t", "Q2", "value"]]).T
    noises, weightings, spreads = zip(*(part.errors for part in parts), strict=True)
    return GPDData(
        Functionals(kind.long(), x, xi, t, Q2),
        values,
        Noise.joined(noises),
        tuple(Channel(gpd, flavour, bool(plus)) for gpd, flavour, plus in channels),
        torch.tensor(index),
        tuple(DataSet(str(name), error) for name, error in norms.first().items()),
        to_tensor(norms.ngroup()).long(),
        Noise.joined(weightings),
        torch.block_diag(*spreads),
        replicas,
    )


def read_data_with_notes(
    cff: Source | None,
    moments: Source | None = None,
    forward: Source | None = None,
    covariance: np.ndarray | None = None,
) -> tuple[GPDData, list[str]]:
    """`read_data`, and a sentence for each table that has columns which were not used."""
    if cff is None and covariance is not None:
        raise InputError("`covariance` is that of the CFFs, but there are none. Give their table.")
    parts = [] if cff is None else [_cffs(cff, covariance)]
    parts += [] if moments is None else [_moments(moments)]
    parts += [] if forward is None else [_forward(forward)]
    if not parts:
        raise InputError("There are no data. Give a table of CFFs, moments or forward limits.")
    return _joined(parts), [note for part in parts for note in unused_note(part.table)]


def read_data(
    cff: Source | None,
    moments: Source | None = None,
    forward: Source | None = None,
    covariance: np.ndarray | None = None,
) -> GPDData:
    """All the tables as one set of data. Different tables are independent."""
    return read_data_with_notes(cff, moments, forward, covariance)[0]
