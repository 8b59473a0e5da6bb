"""Who runs in a step, and what is kept of it. Nothing here imports torch."""
