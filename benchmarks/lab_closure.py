"""Pulls of the whole chain: lab momenta, a flat MC, a steep cross section and feed-in."""

import argparse
from tempfile import TemporaryDirectory

import pandas as pd

from sbi_vm import fit, generate_lab

QUANTITIES = ["sigma_T", "sigma_L", "R", "r04_00", "r5_00", "re_T11", "im_T00"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experiments", type=int, default=20)
    parser.add_argument("--events", type=int, default=30_000)
    options, tables = parser.parse_args(), []
    for seed in range(100, 100 + options.experiments):
        with TemporaryDirectory() as folder:
            path = generate_lab(
                folder, meson="rho0", events=options.events, mc_factor=6, seed=seed, progress=False
            )
            truth = pd.read_csv(path.with_name("truth.csv")).set_index(["bin", "quantity"])["value"]
            for bin_ in fit(path, cross_checks=False, progress=False).bins:
                pull = (bin_.draws.mean() - truth[bin_.number]) / bin_.draws.std()
                tables.append(pull[QUANTITIES])
    print(pd.DataFrame(tables).agg(["mean", "std"]).round(2))


if __name__ == "__main__":
    main()
