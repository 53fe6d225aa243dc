"""The error that users are meant to read."""


class HiSparseError(ValueError):
    """Names a cause and its fix. The command line prints it without a traceback."""
