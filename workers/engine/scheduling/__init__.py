"""The scheduler and the prefix cache. Begin with scheduler.py. Nothing here imports torch."""
