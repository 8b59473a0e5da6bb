"""A model's files: finding, reading and identifying them, and the quantised formats."""
