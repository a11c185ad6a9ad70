"""Flavour combinations, as weights of u, d and s."""

__all__ = ["CHARGE_WEIGHTED", "FLAVOURS"]

CHARGE_WEIGHTED = "charge-weighted"
FLAVOURS: dict[str, tuple[float, float, float]] = {
    CHARGE_WEIGHTED: (4 / 9, 1 / 9, 1 / 9),
    "u": (1, 0, 0),
    "d": (0, 1, 0),
    "s": (0, 0, 1),
    "u+d": (1, 1, 0),
    "u-d": (1, -1, 0),
}
