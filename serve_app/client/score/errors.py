"""The two failures of a scoring run."""


class ScoreError(Exception):
    """The run cannot go on; the message says why."""


class BadRowError(Exception):
    """One row cannot be scored; the others go on."""
