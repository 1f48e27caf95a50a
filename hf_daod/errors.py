"""The one error that the command line shows without a traceback."""


class UserError(Exception):
    """A mistake in what the user gave. The message names the file or flag, and the remedy."""
