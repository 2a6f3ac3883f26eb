"""Failures that the user can mend. The command line prints these without a traceback."""


class DytagError(Exception):
    """The message names the cause and, where there is one, the next step."""


class ConfigError(DytagError):
    """A setting is unknown, out of range or at odds with another."""


class DataError(DytagError):
    """An input file or a dataset cannot be used as it is."""


class StorageError(DytagError):
    """A path or URL cannot be read or written."""


class ClusterError(DytagError):
    """The cluster cannot be reached, or cannot hold the job."""


class RunError(DytagError):
    """A run cannot start, continue or be opened."""


class Preempted(DytagError):
    """A job was told to stop, and has saved what it needs to resume."""
