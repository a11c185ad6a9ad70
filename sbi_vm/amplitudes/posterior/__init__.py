"""Sampling. In: a `Likelihood` and a prior. Out: a `BinPosterior` of exact draws."""
