"""Writes scores as JSON or binary columns, for every dialect."""
