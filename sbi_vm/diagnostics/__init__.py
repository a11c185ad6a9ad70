"""Whether to trust a posterior, and which estimator to choose. These know no physics."""
