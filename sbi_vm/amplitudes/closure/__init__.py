"""Closure studies. In: an analysis and one truth. Out: the bias and coverage of its fit."""
