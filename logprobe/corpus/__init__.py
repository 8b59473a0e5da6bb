"""Scores many inputs, or a large one, in parts: in this process or on Ray Data."""
