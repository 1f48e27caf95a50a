"""The package's one exception."""


class KernelError(RuntimeError):
    """A backend cannot run here, or gave wrong numbers. The message names the remedy."""
