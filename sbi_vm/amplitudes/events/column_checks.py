"""Which columns a file must have, what their values must be, and the likeliest cause if not."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import pandas as pd

from sbi_vm.amplitudes.column_names import ANGLES, KINEMATICS, TRUE
from sbi_vm.amplitudes.events.columns import LARGEST_AZIMUTH, EventColumns
from sbi_vm.amplitudes.settings import Analysis, RunSettings
from sbi_vm.errors import InputError
from sbi_vm.io.tables import Table
from sbi_vm.seeding import spread_rows
from sbi_vm.simulators.vector_meson.four_vectors import momentum_names
from sbi_vm.simulators.vector_meson.kinematics import MESONS, PROTON_MASS

__all__ = [
    "NOT_FINITE",
    "check_conventions",
    "check_placeholders",
    "check_states",
    "needed_columns",
    "odd_polarization",
    "row_error",
    "rule_for",
]

NOT_FINITE = "It must be a finite number: correct such rows, or set missing_values = [nan]."
_ROUNDING = 1e-5
_PLACEHOLDERS = (-999, -1000, -9999, -10_000, -99_999, -100_000)
_ENOUGH_ROWS = 50
_LEAST_POLARIZATION = 1e-3

_Rule = tuple[Callable[[np.ndarray], np.ndarray], str]
_AZIMUTH: _Rule = (
    lambda x: abs(x) <= LARGEST_AZIMUTH,
    'Azimuths must be in radians, within ±2π. For degrees, set angle_unit = "degrees".',
)
_STATE: _Rule = (lambda x: (x == 0) | (abs(x) == 1), "It must be +1, −1, or 0 for unknown.")
_RULES: dict[str, _Rule] = {
    "cos_theta": (lambda x: abs(x) <= 1 + _ROUNDING, "It must be a cosine, from −1 to 1."),
    "phi_decay": _AZIMUTH,
    "phi_prod": _AZIMUTH,
    "phi_spin": _AZIMUTH,
    "Q2": (lambda x: x > 0, "It must be positive, in GeV²."),
    "t": (lambda x: abs(x) < 500, 'It must be in GeV². For MeV², set momentum_unit = "MeV".'),
    "xB": (lambda x: (x > 0) & (x < 1), "It must lie between 0 and 1."),
    "epsilon": (lambda x: (x > 0) & (x <= 1), "It must lie between 0 and 1."),
    "beam_polarization": (lambda x: abs(x) <= 1, "It must be a fraction, not a percentage."),
    "helicity": _STATE,
    "target_spin": _STATE,
}


def needed_columns(
    columns: EventColumns, analysis: Analysis, run: RunSettings, is_mc: bool, weighted: bool
) -> list[str]:
    """Those that the fit reads, besides the weight. It is an error if a required one is missing.

    Args:
        weighted: whether a formula takes the weight from columns of the user's.
    """
    table = columns.table
    if "cos_theta" not in table and not columns.has_momenta():
        hadrons = [name for name in MESONS[analysis.meson].final_state if f"{name}_px" in table]
        if hadrons or ("pid" in table.origins and table.lists):
            raise InputError(
                f"{table.label}: the events have no scattered {analysis.lepton}, and beams of real "
                "photons are not fitted. Check 'lepton' and 'final_state', or map 'electron_px' "
                "and the others under [columns]."
            )
    reasons = dict.fromkeys(
        ANGLES, "Add it or the lab momenta, or map your own name to it under [columns]."
    )
    if "epsilon" not in columns.table:
        reasons |= dict.fromkeys(("Q2", "xB"), "Give either 'epsilon', or 'Q2' and 'xB'.")
    if run.target != "unpolarized" and run.target_axis == "beam":
        reasons |= dict.fromkeys(("Q2", "xB"), "The photon's angle to the target spin needs it.")
    if run.target == "transverse":
        reasons["phi_spin"] = (
            "A transverse target needs it in the data and the MC, or else lab momenta and "
            "'spin_azimuth_degrees'."
        )
    if is_mc and analysis.absolute and not (run.generated or weighted):
        reasons["weight"] = "With a 'luminosity', the MC needs it, 'mc_weight' or [run.generated]."
    if not is_mc:
        helicities, spins = (set(states) for states in zip(*run.states or [(0, 0)], strict=True))
        polarized = run.beam_polarization or "beam_polarization" in columns.table
        if polarized and (len(helicities) > 1 or not run.states):
            reasons["helicity"] = (
                "Add it, or set beam_polarization = 0. For a beam that is never reversed, "
                'set state_luminosity = { "+" = 1 }.'
            )
        if run.target != "unpolarized" and (len(spins) > 1 or not run.states):
            reasons["target_spin"] = "A polarized target needs it."
        if analysis.threshold_envelope:
            reasons |= dict.fromkeys(KINEMATICS, "The setting 'threshold_envelope' needs it.")
    for name, reason in reasons.items():
        columns.require(name, reason)
    names = [*reasons, "epsilon", *KINEMATICS, "beam_energy", "beam_polarization"]
    if is_mc:
        names += [name + TRUE for name in names]
    else:
        names += ["helicity", "target_spin"][: 1 + (run.target != "unpolarized")] * bool(run.states)
        names += [name for name in analysis.bin_names if name != "minus_t"]
    return [name for name in dict.fromkeys(names) if columns.is_own(name) and name != "weight"]


def rule_for(name: str, columns: EventColumns, run: RunSettings) -> _Rule:
    """A test of each value, and what to say of one that fails."""
    base = name.removesuffix(TRUE)
    if base == "epsilon" and name not in columns.table:
        return _RULES[base][0], (
            f"Its Q2 and xB are out of reach for beam_energy = {run.beam_energy}. Check the beam "
            "energy, and that all units are GeV."
        )
    return _RULES.get(base, (np.isfinite, NOT_FINITE))


def row_error(
    table: Table, name: str, values: np.ndarray, rows: np.ndarray, why: str
) -> InputError:
    """An error that shows the file's own cell, or else the derived value."""
    twin = name.replace("minus_t", "t") if "minus_t" in name else f"minus_{name}"
    name = twin if name not in table and twin in table else name
    if name not in table or (name == "weight" and np.isfinite(table.numbers(name)[rows[0]])):
        table = Table(table.label, pd.DataFrame({name: values.round(5)}, table.frame.index))
    return table.error(name, rows, why)


def check_placeholders(columns: EventColumns, kept: np.ndarray, analysis: Analysis) -> None:
    for name in sorted(columns.used):
        values = columns.raw(name)
        if np.nanmin(values, initial=0) > max(_PLACEHOLDERS):
            continue
        rows = np.flatnonzero(np.isin(values, _PLACEHOLDERS) & kept)
        # A momentum that is rounded to whole MeV hits one of these now and then.
        if len(rows) > (0.005 * len(values) if analysis.momentum_unit == "MeV" else 0):
            raise columns.table.error(
                name,
                rows,
                "That looks like a placeholder. To drop and count such rows, set "
                f"missing_values = [{values[rows[0]]:.0f}].",
            )


def odd_polarization(columns: EventColumns, used: np.ndarray) -> InputError | None:
    """Zeros, denormals, signs and lone ones would enter the mean, and scale the asymmetries."""
    values = columns("beam_polarization")
    is_one = (values == 1) & np.any(used & (values < 1))
    rows = np.flatnonzero(used & ((values < _LEAST_POLARIZATION) | is_one))
    if not len(rows):
        return None
    return columns.table.error(
        "beam_polarization",
        rows,
        "That looks like a placeholder, a value that was never set, or a sign. It must be the size "
        "of the polarization, with any sign in 'helicity', which is 0 for an unpolarized event. "
        "Correct the column, set the helicity of such rows to 0, or "
        "list it in ignore_columns and set the run's beam_polarization.",
    )


def check_states(states: Counter[tuple[int, int]], run: RunSettings, label: str) -> None:
    if run.states and (unlisted := set(states) - set(run.states)):
        raise InputError(
            f"{label} has events with (helicity, target_spin) = {min(unlisted)}, which "
            "'state_luminosity' does not list. Add that state, or cut those events."
        )
    for index, name in enumerate(("helicity", "target_spin")):
        one_sign = len({state[index] for state in states} - {0}) == 1
        if one_sign and states.total() >= _ENOUGH_ROWS and not run.states:
            remedy = 'helicity_coding = "0/1"' if index == 0 else "it to ±1"
            raise InputError(
                f"{label}: column '{name}' has only one sign, and 0 means unknown. To recode a "
                f"0/1 column, set {remedy}. If the sign was never reversed, say so with "
                "'state_luminosity'."
            )


def check_conventions(
    columns: EventColumns, kept: np.ndarray, analysis: Analysis, run: RunSettings
) -> None:
    """Units, beam energy and meson, judged by the typical row."""
    sample = np.flatnonzero(kept)[spread_rows(int(kept.sum()), 2000)]
    if not len(sample):
        return
    table = columns.table.take(sample)
    columns, energy = EventColumns(table, analysis, run), run.beam_energy

    def typical(values: np.ndarray) -> float:
        return float(pd.Series(values).median())

    def refuse(finding: str, remedy: str) -> InputError:
        return InputError(f"{table.label}: {finding}. {remedy}")

    in_mev = 'If it is in MeV, set momentum_unit = "MeV"; otherwise check beam_energy.'
    check_beam = f"Check beam_energy = {energy}, which is in GeV, and momentum_unit."
    if columns.has_momenta():
        size = typical(np.linalg.norm([columns(n) for n in momentum_names("electron")], axis=0))
        if size > 3 * energy:
            raise refuse(f"the lepton's momentum is typically {size:.4g}, above the beam's", in_mev)
        # At a collider the missing energy is that in the proton's rest frame.
        at_rest = typical(columns("beam_energy")) if "target_px" in table else energy
        if abs(missing := typical(columns("missing_energy"))) > max(0.15, 0.015 * at_rest):
            raise refuse(
                f"the missing energy is typically {missing:.3g} GeV",
                f"{check_beam} If both are right, check meson = '{analysis.meson}'.",
            )
        meson, mass = MESONS[analysis.meson], typical(columns("mass"))
        if abs(mass - meson.mass) > 0.08 + 1.5 * meson.width:
            raise refuse(
                f"the daughters' mass is typically {mass:.3f} GeV",
                f"Check meson = '{analysis.meson}' and beam_energy, or set 'mass_window'.",
            )
    if columns.is_own("Q2") and columns.is_own("xB"):
        if (Q2 := typical(columns("Q2"))) > 200 * PROTON_MASS * energy:
            raise refuse(f"column 'Q2' is typically {Q2:.4g}, far beyond the beam's reach", in_mev)
        if "epsilon" not in table and 0 < (y := typical(columns.derive("y").numpy())) < 0.003:
            raise refuse(f"the photon takes only {y:.2g} of the beam's energy", check_beam)
        difference = typical(columns("epsilon") - columns.derive("epsilon").numpy())
        if abs(difference) > 0.03 and 0 < typical(columns("xB")) < 1:
            raise refuse(
                f"column 'epsilon' differs by {difference:.2f} from what Q2 and xB give", check_beam
            )
    in_degrees = analysis.angle_unit == "degrees" and "phi_prod" in table
    if in_degrees and len(sample) >= _ENOUGH_ROWS and np.nanmax(abs(columns("phi_prod"))) < 0.11:
        raise refuse("column 'phi_prod' stays within ±2π, as radians do", "Remove 'angle_unit'.")
