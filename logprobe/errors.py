"""The client's exceptions."""


class LogprobeError(Exception):
    """The work cannot go on; the message says why."""


class InputError(LogprobeError, ValueError):
    """One text, question or conversation cannot be scored; others can."""


class EmptyTextError(InputError):
    """A row's text is empty, or only white space."""
