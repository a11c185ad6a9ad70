"""Generalized parton distributions, and the linear maps to what is measured."""
