"""Updates of the weights in a replica: their names, their checks, and a trainer's groups."""
