"""The statistics. In: each bin's rows. Out: a `Likelihood` of that bin's amplitudes."""
