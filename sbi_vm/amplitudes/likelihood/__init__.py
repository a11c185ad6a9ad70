"""The statistics. In: each bin's rows. Out: a `Likelihood` of that bin's amplitudes.

`Model` says how a bin's intensity varies, `sums` sets it against the data, and `joint` ties the
bins together and integrates over all but the amplitudes.
"""
