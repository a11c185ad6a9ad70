"""The analysis that turns Compton form factors and moments into GPDs."""
