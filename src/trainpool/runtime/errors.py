"""The runtime's one exception."""


class Problem(Exception):
    """A fault that a restart cannot cure. Its text is shown without a traceback."""
