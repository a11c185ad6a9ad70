"""Reading. In: the settings and the files that they name. Out: each bin's checked `BinRows`."""
