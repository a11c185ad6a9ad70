"""Pseudo-data. In: true amplitudes and a detector. Out: files that are ready to fit."""
