"""Errors that end a command with one line and no traceback."""


class StartupError(Exception):
    """A server cannot start, for a reason that its user can mend. The message is one line."""


class OptionError(StartupError, ValueError):
    """A launch option is unknown, out of range, or at odds with another."""
