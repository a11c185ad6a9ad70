"""Our names for the columns of events, and the user's mapping onto them."""

from collections.abc import Mapping

from sbi_vm.errors import suggestion

__all__ = [
    "ANGLES",
    "AZIMUTHS",
    "DIMENSIONS",
    "KINEMATICS",
    "KNOWN_COLUMNS",
    "LISTS",
    "PARTICLES",
    "TRUE",
    "entries",
    "mapping_of",
]

TRUE = "_true"
ANGLES = ("cos_theta", "phi_decay", "phi_prod")
KINEMATICS = ("Q2", "xB", "t")
AZIMUTHS = ("phi_decay", "phi_prod", "phi_spin")
PARTICLES = ("beam", "target", "electron", "proton", "plus", "minus", "zero")
LISTS = ("pid", "px", "py", "pz")

# A vector is mapped whole, as its three components.
_VECTORS = {
    f"{name}{suffix}": {axis: f"{prefix}{axis}{suffix}" for axis in LISTS[1:]}
    for name, prefix in (*((p, f"{p}_") for p in PARTICLES), ("particles", ""))
    for suffix in ("", TRUE)
}
# The power of energy in each column's unit.
DIMENSIONS = {f"{particle}_{axis}": 1 for particle in PARTICLES for axis in LISTS[1:]}
DIMENSIONS |= dict.fromkeys(("W", "nu", "mass", "beam_energy"), 1)
DIMENSIONS |= dict.fromkeys(("Q2", "t", "minus_t", "t_prime", "pT2"), 2)
_MEASURED = (*ANGLES, "phi_spin", "xB", "y", "epsilon", *DIMENSIONS, *LISTS)
KNOWN_COLUMNS = (
    *_MEASURED,
    *(name + TRUE for name in _MEASURED),
    *("helicity", "target_spin", "beam_polarization", "weight", "radiative_weight", "exclusive"),
)


def entries(columns: Mapping[str, str]) -> dict[str, str]:
    """The [columns] table as theirs → ours, whichever way round each entry was written."""
    ours, found = (*KNOWN_COLUMNS, *_VECTORS), dict[str, str]()
    for key, value in columns.items():
        if value not in ours and key not in ours:
            raise ValueError(
                f"holds '{value}', which is none of our names. {suggestion(value, ours)}"
            )
        theirs, name = (key, value) if value in ours else (value, key)
        if found.setdefault(theirs, name) != name:
            raise ValueError(f"maps '{theirs}' to both '{found[theirs]}' and '{name}'; keep one")
    return found


def mapping_of(entries: Mapping[str, str]) -> dict[str, str]:
    """With an entry for each component of a vector."""
    mapping: dict[str, str] = {}
    for theirs, ours in entries.items():
        parts = {f"{theirs}.{axis}": name for axis, name in _VECTORS.get(ours, {}).items()}
        mapping |= parts or {theirs: ours}
    return mapping
