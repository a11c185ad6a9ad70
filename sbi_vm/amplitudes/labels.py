"""Quantities as physicists write them."""

import re

__all__ = ["label"]

_SYMBOLS = {
    "sigma_T": r"$\sigma_T$",
    "sigma_L": r"$\sigma_L$",
    "sigma_U": r"$\sigma_T + \varepsilon\sigma_L$",
    "R": r"$R = \sigma_L/\sigma_T$",
    "R_with_flip": r"$R$, flip marginalized",
    "cos_theta": r"$\cos\theta$",
    "phi_decay": r"$\varphi$",
    "phi_prod": r"$\Phi$",
    "psi": r"$\psi = \varphi - \Phi$",
    "t": r"$|t|$ (GeV$^2$)",
    "minus_t": r"$|t|$ (GeV$^2$)",
    "t_prime": r"$t'$ (GeV$^2$)",
    "Q2": r"$Q^2$ (GeV$^2$)",
    "pT2": r"$p_T^2$ (GeV$^2$)",
    "xB": r"$x_B$",
    "W": r"$W$ (GeV)",
    "epsilon": r"$\varepsilon$",
}


def label(name: str) -> str:
    """A quantity's name in mathtext. Other names are shown as they are."""
    if name.startswith("free_"):
        return f"free {label(name.removeprefix('free_'))}"
    parts = re.fullmatch(r"(?:(re|im|abs)_)?([TUnr])(?:(\d+)?_)?([01]m?[01])(_flip)?", name)
    if not parts:
        return _SYMBOLS.get(name, name.replace("$", r"\$"))
    part, letter, superscript, subscript, flip = parts.groups()
    above = r"\mathrm{flip}" if flip else superscript
    symbol = f"{letter}_{{{subscript.replace('m', '{-}')}}}" + (f"^{{{above}}}" if above else "")
    return f"$|{symbol}|$" if part == "abs" else f"{(part or '').title()} ${symbol}$".strip()
