"""The `sbi-vm` command. Each subcommand calls one public function."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import sbi_vm
from sbi_vm.amplitudes.settings import MesonName, Method, PriorName, TierName, load_analysis
from sbi_vm.errors import InputError

if TYPE_CHECKING:
    from sbi_vm.amplitudes.result import Result

app = typer.Typer(
    help="Posteriors for hadron physics.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Output = Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="The output folder.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


def _show(result: "Result", folder: Path) -> None:
    summary = result.summary
    rows = summary[summary["quantity"].isin(["re_T11", "re_T00", "im_T00", "R"])]
    cells = rows["mean"].map("{:.3g} ± ".format) + rows["sd"].map("{:.2g}".format)
    cells += rows["prior_dominated"].map({True: "*", False: " "})
    table = rows.assign(cell=cells).pivot(index="bin", columns="quantity", values="cell")
    typer.echo(table[rows["quantity"].unique()].reset_index().to_string(index=False))
    if rows["prior_dominated"].any():
        typer.echo("* set mainly by the prior")
    for problem in result.problems:
        typer.echo(problem, err=True)
    typer.echo(f"Report: {folder / 'report.html'}")
    if any(bin_.bad_input for bin_ in result.skipped):
        raise typer.Exit(2)


@app.command()
def demo(
    output: Output = Path("demo"),
    simulations: Annotated[int, typer.Option(min=100, help="For training.")] = 200_000,
    seed: Seed = 0,
) -> None:
    """Train a small DDPM, compare it with the exact posterior, then fit COMPASS data."""
    with _plain_errors():
        pseudo_data, compass = sbi_vm.demo(output, simulations=simulations, seed=seed)
    typer.echo("Pseudo-data:")
    _show(pseudo_data, output)
    typer.echo("COMPASS ρ⁰, in bins of rising Q²:")
    _show(compass, output / "compass")


@app.command()
def generate(
    output: Output = Path("pseudo-data"),
    tier: TierName = "unpolarized",
    meson: MesonName = "phi",
    events: Annotated[int, typer.Option(help="Accepted events in all runs and bins.")] = 40_000,
    mc_factor: Annotated[float, typer.Option(help="Accepted MC rows per event.")] = 20,
    seed: Seed = 0,
) -> None:
    """Write pseudo-data and MC files, with an analysis.toml that is ready to fit."""
    with _plain_errors():
        path = sbi_vm.generate(
            output, tier=tier, meson=meson, events=events, mc_factor=mc_factor, seed=seed
        )
    typer.echo(f"Next: sbi-vm fit {path}")


@app.command()
def fit(
    analysis: Annotated[Path, typer.Argument(help="An analysis.toml.")],
    output: Output = Path("results"),
    method: Method = "auto",
    prior: Annotated[PriorName | None, typer.Option(help="Overrides the settings.")] = None,
    seed: Seed = 0,
) -> None:
    """Helicity amplitudes in every bin, from events and Monte Carlo."""
    with _plain_errors():
        load_analysis(analysis)  # fails before the slow imports
        result = sbi_vm.fit(analysis, method=method, prior=prior, seed=seed)
        _show(result, result.save(output))


@app.command()
def fit_sdme(
    table: Annotated[Path, typer.Argument(help="Columns epsilon, sdme, value, stat, syst.")],
    output: Output = Path("results"),
    covariance: Annotated[Path | None, typer.Option(help="Statistical; replaces stat.")] = None,
    prior: PriorName = "hierarchical",
    sign_convention: Literal["paper", "opposite"] = "paper",
    seed: Seed = 0,
) -> None:
    """Helicity amplitudes from published spin-density matrix elements."""
    with _plain_errors():
        result = sbi_vm.fit_sdme(
            table, covariance=covariance, prior=prior, sign_convention=sign_convention, seed=seed
        )
        _show(result, result.save(output))
