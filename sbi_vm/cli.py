"""The `sbi-vm` command. Each subcommand calls one public function."""

import io
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import sbi_vm
from sbi_vm.amplitudes.settings import MesonName, Method, PriorName, TierName, load_analysis
from sbi_vm.backends import collect_garbage_rarely, default_jobs, workers
from sbi_vm.errors import InputError
from sbi_vm.io import products
from sbi_vm.io.sources import files_of

if TYPE_CHECKING:
    from sbi_vm.amplitudes.result import Result
    from sbi_vm.io.report import Check

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Output = Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="The output folder.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
Jobs = Annotated[int | None, typer.Option(min=1, max=4096, help="Processes; by default up to 8.")]
Scheduler = Annotated[str | None, typer.Option(help="The address of a dask scheduler.")]
Device = Annotated[str, typer.Option(help="For the networks: cpu, or a GPU such as cuda.")]
Range = Annotated[tuple[float, float] | None, typer.Option(help="With --format: low and high.")]


@app.callback()
def _set_up() -> None:
    """Posteriors for hadron physics."""
    collect_garbage_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


@contextmanager
def _writing(output: Path, product: products.Product, *inputs: Any) -> Iterator[None]:
    """Refuse at once a folder that the result could not be saved in, and hold it meanwhile."""
    from sbi_vm.io.folders import claimed  # --help has no need of it

    with _plain_errors(), claimed(output, product, (f for i in inputs for f in files_of(i))):
        yield


def _echo_checks(checks: Sequence["Check"]) -> None:
    for check in checks:
        typer.echo(f"{check.name} {'passed' if check.passed else 'FAILED'}: {check.message}")


def _show(result: "Result", folder: Path) -> None:
    summary = result.summary
    rows = summary[summary["quantity"].isin(["re_T11", "re_T00", "im_T00", "R"])]
    cells = rows["mean"].map("{:.3g} ± ".format) + rows["sd"].map("{:.2g}".format)
    if "syst" in rows:
        cells += rows["syst"].map(" ± {:.2g}".format)
    cells += rows["prior_dominated"].map({True: "*", False: " "})
    table = rows.assign(cell=cells).pivot(index="bin", columns="quantity", values="cell")
    typer.echo(table[rows["quantity"].unique()].reset_index().to_string(index=False))
    if rows["prior_dominated"].any():
        typer.echo("* the prior, more than the data, sets this interval")
    for problem in result.problems:
        typer.echo(problem, err=True)
    typer.echo(f"Report: {folder / 'report.html'}")
    if any(bin_.bad_input for bin_ in result.skipped):
        raise typer.Exit(2)


@app.command()
def demo(
    output: Output = Path("demo"),
    simulations: Annotated[int, typer.Option(help="For training.")] = 200_000,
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
    file_format: Annotated[
        Literal["root", "parquet", "lund"] | None,
        typer.Option("--format", help="Lab four-vectors in this format, in place of angles."),
    ] = None,
    truth: Annotated[Path | None, typer.Option(help="Defines amplitudes(Q2, xB, t).")] = None,
    detector: Annotated[Path | None, typer.Option(help="A trained surrogate.")] = None,
    q2: Range = None,
    xb: Range = None,
    minus_t: Range = None,
    seed: Seed = 0,
) -> None:
    """Write pseudo-data and MC files, with an analysis.toml that is ready to fit."""
    options: dict[str, Any] = {"truth": truth, "detector": detector, "Q2": q2, "xB": xb}
    options |= {"minus_t": minus_t, "file_format": file_format}
    options = {key: value for key, value in options.items() if value is not None}
    with _plain_errors():
        path = (sbi_vm.generate_lab if options else sbi_vm.generate)(
            output, tier=tier, meson=meson, events=events, mc_factor=mc_factor, seed=seed, **options
        )
    typer.echo(f"Next: sbi-vm fit {path}")


@app.command()
def inspect(file: Annotated[Path, typer.Argument(help="Events, in any format.")]) -> None:
    """Show a file's trees and columns, what they map to, and a starting analysis.toml."""
    with _plain_errors():
        typer.echo(sbi_vm.inspect(file))


CrossChecks = Annotated[bool, typer.Option(help="Tests, closure, and R with flip amplitudes.")]
HEPData = Annotated[bool, typer.Option(help="Also write a HEPData submission.")]


@app.command()
def fit(
    analysis: Annotated[Path, typer.Argument(help="An analysis.toml.")],
    output: Output = Path("results"),
    method: Method = "auto",
    model: Annotated[Path | None, typer.Option(help="From train; else the shipped one.")] = None,
    prior: Annotated[PriorName | None, typer.Option(help="Overrides the settings.")] = None,
    cross_checks: CrossChecks = True,
    hepdata: HEPData = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    device: Device = "cpu",
    seed: Seed = 0,
) -> None:
    """Helicity amplitudes from events and Monte Carlo. After a kill, run it again to go on."""
    checkpoints = output / ".unfinished-fit"
    with _plain_errors():
        settings = load_analysis(analysis)  # fails before the slow imports
    with _writing(output, products.FIT, analysis, *(table for *_, table in settings.tables)):
        fits = len(settings.edges) * (1 + len(settings.variation))
        # A process takes as long to start as a few bins take to fit.
        with workers(jobs or default_jobs(fits // 4), scheduler):
            result = sbi_vm.fit(
                analysis,
                method=method,
                model=model,
                prior=prior,
                cross_checks=cross_checks,
                checkpoints=checkpoints,
                device=device,
                seed=seed,
            )
            folder = result.save(output, hepdata=hepdata)
        shutil.rmtree(checkpoints)
        _show(result, folder)


@app.command()
def closure(
    analysis: Annotated[Path, typer.Argument(help="An analysis.toml.")],
    output: Output = Path("results"),
    toys: Annotated[int, typer.Option(help="Each is fitted like the data.")] = 100,
    truth: Annotated[
        Path | None, typer.Option(help="Defines amplitudes(Q2, xB, t); else the fit.")
    ] = None,
    prior: Annotated[PriorName | None, typer.Option(help="Overrides the settings.")] = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    seed: Seed = 0,
) -> None:
    """The bias and coverage of fit at one truth, on your own MC, bins and yields."""
    with _plain_errors():
        tables = [table for *_, table in load_analysis(analysis).tables]
    with (
        _writing(output, products.CLOSURE, analysis, *tables),
        workers(jobs or default_jobs(), scheduler),
    ):
        study = sbi_vm.closure(analysis, toys=toys, truth=truth, prior=prior, seed=seed)
        study.save(output)
    _echo_checks(study.checks)
    typer.echo("\n".join([*study.notes, f"Report: {output / 'closure.html'}"]))


@app.command()
def fit_sdme(
    table: Annotated[Path, typer.Argument(help="Our columns, or HEPData's CSV or YAML.")],
    output: Output = Path("results-sdme"),
    covariance: Annotated[Path | None, typer.Option(help="Statistical; replaces stat.")] = None,
    epsilon: Annotated[float | None, typer.Option(help="If the table does not give it.")] = None,
    prior: PriorName = "physical",
    sign_convention: Literal["paper", "opposite"] = "paper",
    cross_checks: CrossChecks = True,
    hepdata: HEPData = False,
    seed: Seed = 0,
) -> None:
    """Helicity amplitudes from published spin-density matrix elements."""
    with _writing(output, products.SDME_FIT, table, covariance):
        result = sbi_vm.fit_sdme(
            table,
            covariance=covariance,
            epsilon=epsilon,
            prior=prior,
            sign_convention=sign_convention,
            cross_checks=cross_checks,
            seed=seed,
        )
        _show(result, result.save(output, hepdata=hepdata))


@app.command()
def train(
    output: Output = Path("model"),
    tier: Annotated[TierName | None, typer.Option(help="By default, unpolarized.")] = None,
    analysis: Annotated[Path | None, typer.Option(help="Train on its MC, not the family.")] = None,
    members: Annotated[int, typer.Option(help="The size of an ensemble.")] = 1,
    simulations: Annotated[int | None, typer.Option(help="For each member.")] = None,
    epochs: int = 12,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    device: Device = "cpu",
    seed: Seed = 0,
) -> None:
    """Train a model for fit. Run it again after a kill, and it goes on."""
    with _writing(output, products.TRAINING), workers(jobs or default_jobs(), scheduler):
        sbi_vm.train(
            output,
            tier,
            analysis=analysis,
            members=members,
            simulations=simulations,
            epochs=epochs,
            device=device,
            seed=seed,
        )
    typer.echo(f"Next: sbi-vm fit analysis.toml --model {output}")


@app.command()
def train_surrogate(
    sample: Annotated[Path, typer.Argument(help="Generated and reconstructed momenta.")],
    output: Output = Path("surrogate"),
    steps: int = 4000,
    seed: Seed = 0,
) -> None:
    """Learn a detector's acceptance and resolution, for generate --detector."""
    with _writing(output, products.SURROGATE, sample):
        trained = sbi_vm.train_surrogate(sample, steps=steps, seed=seed)
        trained.save(output)
    _echo_checks(trained.checks)
    typer.echo("\n".join([*trained.notes, f"Report: {output / 'surrogate.html'}"]))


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
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    device: Device = "cpu",
    seed: Seed = 0,
) -> None:
    """Test a posterior's intervals on simulations: SBC, coverage, pulls and TARP."""
    from sbi_vm.ddpm import DDPMPosterior
    from sbi_vm.tasks import load_task, trained_prior

    # A network samples faster than a process starts.
    jobs = jobs or (1 if model else default_jobs(truths // 40))
    with _writing(output, products.CALIBRATION), workers(jobs, scheduler):
        task = load_task(simulator, device, trained_prior(model) if model else "physical")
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
    simulations: int = 20_000,
    max_seconds: Annotated[float | None, typer.Option(min=0.1, help="For each training.")] = None,
    device: Device = "cpu",
    seed: Seed = 0,
) -> None:
    """Train several estimators on the same simulations, and score them."""
    from sbi_vm.tasks import load_task

    with _writing(output, products.COMPARISON):
        task = load_task(simulator, device)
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


@app.command()
def reproduce(
    paper: Literal["amplitudes", "pv-inversion", "nngpd"],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Or results-PAPER.")] = None,
    only: Annotated[str | None, typer.Option(help="Some of its studies, with commas.")] = None,
    quick: Annotated[bool, typer.Option(help="A trial, too small to mean anything.")] = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    seed: Seed = 0,
) -> None:
    """Repeat a paper's studies and figures, and set its headline figures beside ours."""
    output = output or Path(f"results-{paper}")
    names = [name.strip() for name in only.split(",")] if only else None
    with _plain_errors(), workers(jobs or (1 if quick else default_jobs()), scheduler):
        headlines = sbi_vm.reproduce(paper, output, only=names, quick=quick, seed=seed)
    typer.echo(f"{headlines.to_string(index=False)}\nReports: {output / '*.html'}")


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
    for note in table.attrs["notes"]:
        typer.echo(note, err=True)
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
    band: Annotated[
        Literal["closure", "paper"], typer.Option(help="A network's, with its bias or without.")
    ] = "closure",
    positivity: Annotated[bool, typer.Option(help="Keep the forward limit positive.")] = False,
    output: Output = Path("results-gpd"),
    seed: Seed = 0,
) -> None:
    """A GPD with error bands, from Compton form factors and moments."""
    with _writing(output, products.GPD_FIT, cff, moments, forward, at):
        result = sbi_vm.gpd_fit(
            cff,
            moments,
            forward=forward,
            at=at,
            method=method,
            band=band,
            positivity=positivity,
            seed=seed,
        )
        result.save(output)
    _echo_checks(result.checks)
    typer.echo("\n".join([*result.notes, f"Report: {output / 'report.html'}"]))
