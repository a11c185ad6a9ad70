"""The `sbi-vm` command. Each subcommand calls one public function."""

import io
import sys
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
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Output = Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="The output folder.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]


@app.callback()
def _tolerate_any_terminal() -> None:
    """Posteriors for hadron physics."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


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
        typer.echo("* the prior, more than the data, sets the width of this interval")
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
    output: Output = Path("results-sdme"),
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


SimulatorName = Annotated[
    str,
    typer.Argument(help="unpolarized, longitudinal, full, gpd-basis, gpd-dd, or a FILE.py."),
]


@app.command()
def calibrate(
    simulator: SimulatorName = "unpolarized",
    model: Annotated[
        Path | None, typer.Option(help="A saved DDPM; else the exact posterior.")
    ] = None,
    output: Output = Path("results"),
    truths: int = 500,
    seed: Seed = 0,
) -> None:
    """Test a posterior's intervals on simulations: SBC, coverage, pulls and TARP."""
    from sbi_vm.ddpm import DDPMPosterior
    from sbi_vm.tasks import load_task

    with _plain_errors():
        task = load_task(simulator)
        posterior = DDPMPosterior.load(model, task.prior) if model else task.exact
        if posterior is None:
            raise InputError(
                f"{simulator} has no exact posterior. Give a trained one with --model."
            )
        result = sbi_vm.calibrate(
            posterior, task.simulator, task.prior, num_truths=truths, seed=seed
        )
        result.save(output)
    typer.echo(f"{result.verdict}\nReport: {output / 'calibration.html'}")


@app.command()
def compare(
    simulator: SimulatorName = "unpolarized",
    estimators: Annotated[str, typer.Option(help="With commas.")] = "ddpm,maf,nsf,fmpe,npse",
    output: Output = Path("results"),
    simulations: Annotated[int, typer.Option(min=100)] = 20_000,
    max_seconds: Annotated[float | None, typer.Option(min=0.1, help="For each training.")] = None,
    seed: Seed = 0,
) -> None:
    """Train several estimators on the same simulations, and score them."""
    from sbi_vm.tasks import load_task

    with _plain_errors():
        task = load_task(simulator)
        result = sbi_vm.compare(
            task.prior,
            task.simulator,
            [name.strip().lower() for name in estimators.split(",")],
            exact=task.exact,
            num_simulations=simulations,
            max_seconds=max_seconds,
            seed=seed,
        )
        result.save(output)
    typer.echo(result.table.to_string(float_format="{:.3g}".format))
    typer.echo(f"Report: {output / 'comparison.html'}")


gpd = typer.Typer(help="Generalized parton distributions.", no_args_is_help=True)
app.add_typer(gpd, name="gpd")


@gpd.command("cff")
def gpd_cff(
    points: Annotated[Path, typer.Argument(help="Columns xi (or xB), t and Q2.")],
    model: Literal["gk", "spectator"] = "gk",
) -> None:
    """Print a model's leading-order Compton form factors as CSV."""
    with _plain_errors():
        table = sbi_vm.gpd_cff(points, model)
    typer.echo(table.to_csv(index=False), nl=False)
    if rows := table.attrs["unphysical"]:
        shown = ", ".join(map(str, rows[:10])) + ", …" * (len(rows) > 10)
        typer.echo(f"Unphysical t, below its kinematic minimum, in data rows {shown}.", err=True)


@gpd.command("fit")
def gpd_fit(
    cff: Annotated[Path | None, typer.Argument(help="CFFs with errors or replicas.")] = None,
    moments: Annotated[Path | None, typer.Option(help="Mellin moments and form factors.")] = None,
    forward: Annotated[Path | None, typer.Option(help="Values at ξ = t = 0.")] = None,
    at: Annotated[Path | None, typer.Option(help="Points x, xi, t, Q2 to report.")] = None,
    method: Literal["gaussian", "pvdnn", "nngpd", "ddpm"] = "gaussian",
    output: Output = Path("results-gpd"),
    seed: Seed = 0,
) -> None:
    """A GPD with error bands, from Compton form factors and moments."""
    with _plain_errors():
        result = sbi_vm.gpd_fit(cff, moments, forward=forward, at=at, method=method, seed=seed)
        result.save(output)
    for check in result.checks:
        typer.echo(f"{check.name} {'passed' if check.passed else 'FAILED'}: {check.message}")
    typer.echo("\n".join([*result.notes, f"Report: {output / 'report.html'}"]))
