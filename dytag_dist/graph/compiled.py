"""Loops that numba compiles at their first use, and keeps on disk for later processes.

Those files name the classes of a loop's arguments. So keep such a class's name, or rename the loop with it.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numba

P = ParamSpec("P")
T = TypeVar("T")


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """It takes NumPy arrays, and releases the interpreter's lock, so that threads can plan side by side."""
    return cast(Callable[P, T], numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: Callable[P, T]) -> Callable[P, T]:
    """A small step of a compiled loop. As a call, it would count references to each of its arrays."""
    return cast(Callable[P, T], numba.njit(inline="always", error_model="numpy")(function))
