"""Figures, drawn with matplotlib and free of its global state."""
