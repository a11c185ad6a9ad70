"""The trained models. In: a `Likelihood`. Out: a `Proposal` of nearly right draws."""
