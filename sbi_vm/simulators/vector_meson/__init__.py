"""Exclusive electroproduction of a vector meson that decays to two pseudoscalars."""
