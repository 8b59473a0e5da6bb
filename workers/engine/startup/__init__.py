"""Loading, the choice of runner and backend, and the comparison with eager transformers."""
