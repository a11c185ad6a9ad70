"""Judging a fit. In: a bin's likelihood and draws. Out: a `FittedBin`, with its verdicts."""
