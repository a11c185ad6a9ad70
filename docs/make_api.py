"""Write `api.md` from the docstrings. With --check, fail if it is out of date."""

import inspect
import sys
import textwrap
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
# With None, everything in the module's `__all__`.
MODULES = {
    "sbi_vm": None,
    "sbi_vm.priors": None,
    "sbi_vm.simulators": None,
    "sbi_vm.embeddings": None,
    "sbi_vm.ddpm": ["DDPMConfig", "DDPMPosterior"],
    "sbi_vm.amplitudes.result": None,
    "sbi_vm.gpd.fit": ["GPDResult"],
    "sbi_vm.diagnostics.calibration": ["Calibration"],
    "sbi_vm.diagnostics.comparison": ["Comparison"],
}


def call(name: str, function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("<class '", "").replace("'>", "")


def prose(documented: Any) -> str:
    """A docstring, with its Args or Attributes as a list."""
    lines = []
    for line in inspect.cleandoc(documented.__doc__ or "").splitlines():
        if line in ("Args:", "Attributes:"):
            continue
        if line.startswith("    ") and not line.startswith("     ") and ": " in line:
            names, meaning = line.strip().split(": ", 1)
            line = f"- `{names}`: {meaning}"
        lines.append(line.replace("        ", "  ").replace("|", r"\|"))
    return "\n".join(lines)


def entry(name: str, thing: Any) -> list[str]:
    parts = [f"### `{name}`"]
    if not (inspect.isclass(thing) and issubclass(thing, Exception)):
        text = textwrap.fill(call(name, thing), 100, subsequent_indent="    ")
        parts.append(f"```text\n{text}\n```")
    parts.append(prose(thing))
    bases = thing.__mro__ if inspect.isclass(thing) else ()
    ours = [base for base in bases if base.__module__.startswith("sbi_vm")]
    for key in dict.fromkeys(key for base in reversed(ours) for key in vars(base)):
        member = getattr(thing, key, None)
        own = inspect.isroutine(member) or isinstance(member, property)
        if own and not key.startswith(("_", "model_")) and member.__doc__:
            shown = call(key, member) if callable(member) else key
            parts += [f"**`.{shown}`**", prose(member)]
    return parts


def page() -> str:
    parts = ["# Python API", "`docs/make_api.py` writes this page from the docstrings."]
    for path, names in MODULES.items():
        module = import_module(path)
        parts.append(f"## {path}")
        for name in names or module.__all__:
            parts += entry(name, getattr(module, name))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page(), "utf-8")
    elif PAGE.read_text("utf-8") != page():
        sys.exit("docs/api.md is out of date. Run docs/make_api.py.")
