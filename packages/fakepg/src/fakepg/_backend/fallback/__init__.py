"""Mirror mode's backend in pure Python, for a machine on which the core cannot be compiled."""
