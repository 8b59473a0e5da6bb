"""The HTTP API: request -> job, token reports -> reply. It imports neither Ray nor torch."""
