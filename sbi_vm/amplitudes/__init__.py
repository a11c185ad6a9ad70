"""Helicity amplitudes of a vector meson, from events or from published SDMEs.

`fit` and `fit_sdme` lead through the stages, each a folder that knows only the earlier ones:

    events ─► likelihood ─► network ─► posterior ─► checks ─► output
"""
