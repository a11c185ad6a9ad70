"""The three papers' studies, repeated with this package."""
