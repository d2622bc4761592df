"""Failures that a command reports in words. Apart from their sources, so that catching them loads nothing."""


class InputError(Exception):
    """Input that cannot be used. The message begins with where it is."""


class UnhealthyError(Exception):
    """Work that cannot go on. The message names the cause and its cure."""


class UnreadableError(UnhealthyError):
    """A stored object that this release cannot read, even leaving out what it does not know."""
