"""Checks a request against the model and the limits, makes its job, and runs it."""
