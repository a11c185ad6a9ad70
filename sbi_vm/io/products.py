"""The files that each command writes, so that their places can be checked before it starts."""

from collections.abc import Collection
from dataclasses import dataclass, replace

__all__ = [
    "CALIBRATION",
    "CLOSURE",
    "COMPARISON",
    "FIT",
    "GPD_FIT",
    "MODEL",
    "PSEUDO_DATA",
    "SDME_FIT",
    "SURROGATE",
    "TRAINING",
    "Product",
    "product_with",
]


@dataclass(frozen=True)
class Product:
    """What one command leaves in its folder. Two that share a file's name cannot share a folder.

    Attributes:
        names: all the files that it may have. The first is always there.
        grows: each save adds files, where otherwise it replaces them all.
        replaceable: whether the same command may write over it.
    """

    command: str
    names: tuple[str, ...]
    grows: bool = False
    replaceable: bool = True


_TABLES = ("summary", "covariance", "diagnostics", "modes", "systematics", "bin_covariances")
_TABLES_OF_EVENTS = (
    "free_sdmes",
    "free_covariance",
    "averages",
    "nuisances",
    "projections",
    "rosenbluth",
)
_POSTERIOR = ("posterior.nc", "report.html")

FIT = Product(
    "fit", (*(f"{n}.csv" for n in (*_TABLES, *_TABLES_OF_EVENTS)), *_POSTERIOR, "hepdata.tar.gz")
)
SDME_FIT = replace(FIT, command="fit-sdme")
CLOSURE = Product("closure", ("closure.csv", "closure.html"))
GPD_FIT = Product(
    "gpd fit", ("gpd.csv", "derived.csv", "densities.csv", "datasets.csv", *_POSTERIOR)
)
CALIBRATION = Product("calibrate", ("calibration.html", "calibration.csv", "calibration.nc"))
COMPARISON = Product("compare", ("comparison.html", "comparison.csv"))
MODEL = Product("DDPMPosterior.save", ("model.json", "model.safetensors"))
SURROGATE = Product("train-surrogate", ("surrogate.safetensors", "surrogate.html"))
# `train` itself refuses a folder that holds a model.
TRAINING = Product("train", ())
# Users put their own events and settings in the place of these.
PSEUDO_DATA = Product("generate", ("analysis.toml", "truth.csv"), replaceable=False)


def product_with(names: Collection[str]) -> Product:
    known = (GPD_FIT, FIT, CALIBRATION, COMPARISON, MODEL, SURROGATE)
    return next((p for p in known if p.names[0] in names), Product("save", (), grows=True))
