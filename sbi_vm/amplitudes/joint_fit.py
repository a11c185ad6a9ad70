"""One fit of all bins: their sums, the joint model, each bin's draws, and their common order."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import NamedTuple

import pandas as pd
from joblib import parallel_config

from sbi_vm.amplitudes.bin_fitter import BinFitter
from sbi_vm.amplitudes.bins import SkippedBin, fit_each
from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.checks.runs import runs_agree
from sbi_vm.amplitudes.events.rows import BinRows
from sbi_vm.amplitudes.likelihood.joint import Marginal, marginalize
from sbi_vm.amplitudes.posterior.coupling import couple
from sbi_vm.io.checkpoints import Checkpoints
from sbi_vm.parallel import one_thread, releasing_memory
from sbi_vm.seeding import seeded

__all__ = ["JointFit", "fit_jointly"]


class JointFit(NamedTuple):
    """`scale_errors` has a draw for each of the bins' draws, in units of the stated errors."""

    bins: dict[int, FittedBin]
    skipped: list[SkippedBin]
    scale_errors: pd.DataFrame
    marginals: dict[int, Marginal]


def fit_jointly(
    labels: Mapping[int, str],
    rows: Callable[[int], BinRows],
    fitter: BinFitter,
    seed: int,
    description: str | None = None,
    saved: Checkpoints | None = None,
    rows_stay_here: bool = False,
) -> JointFit:
    """Fit the bins that `labels` names.

    Args:
        description: of the progress bar, if there is to be one.
        saved: finished bins' draws are kept there, and not made again.
        rows_stay_here: they are too many to send to workers.
    """
    with parallel_config("sequential", n_jobs=1) if rows_stay_here else nullcontext():
        summed, skipped = fit_each(
            labels, rows, fitter.sum, (seed, 0), description and "Folding the MC"
        )
    if not summed:
        return JointFit({}, skipped, pd.DataFrame(), {})
    t_primes = {number: one.t_prime for number, one in summed.items()}
    with seeded(seed, 1), one_thread():
        marginals, names = marginalize({number: summed.pop(number).sums for number in t_primes})
    fitted, failed = fit_each(
        {number: labels[number] for number in marginals},
        lambda number: (marginals[number], t_primes[number], saved and saved.load(number)),
        fitter.fit,
        (seed, 2),
        description,
        (lambda number, bin_: saved.save(number, bin_.posterior.record())) if saved else None,
    )
    if not fitted:
        return JointFit({}, skipped + failed, pd.DataFrame(), {})
    with seeded(seed, 3), one_thread():
        orders, errors = couple(marginals, {n: bin_.posterior.theta for n, bin_ in fitted.items()})
    agreement = runs_agree(bin_.contrasts for bin_ in fitted.values())
    common = (agreement,) if agreement else ()
    bins = {
        number: fitted.pop(number).among_others(orders[number], common)
        for number in releasing_memory(sorted(orders))
    }
    return JointFit(bins, skipped + failed, pd.DataFrame(errors.numpy(), columns=names), marginals)
