"""DDPM beside sbi's estimators on the unpolarized simulator, with short DDPM runs too."""

import argparse
from functools import partial

from sbi_vm import DDPM, compare
from sbi_vm.ddpm import DDPMConfig
from sbi_vm.diagnostics.estimators import ESTIMATORS
from sbi_vm.tasks import load_task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=20_000)
    parser.add_argument("--max-seconds", type=float)
    options = parser.parse_args()
    short = {
        f"ddpm, {epochs} epochs": partial(
            DDPM, config=DDPMConfig(epochs=epochs), show_progress_bars=False
        )
        for epochs in (5, 15)
    }
    task = load_task("unpolarized")
    result = compare(
        task.prior,
        task.simulator,
        short | ESTIMATORS,
        exact=task.exact,
        num_simulations=options.simulations,
        num_truths=30,
        max_seconds=options.max_seconds,
    )
    print(result.table.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
