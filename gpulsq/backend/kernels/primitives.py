"""What the kernels' algorithms ask of a device. These are declarations: each target defines them.

A number is a vector of lanes, in double or in doubled precision. The lanes hold several problems,
or adjacent columns of one, or both. On the CPU they are a SIMD register. On a GPU they are the 32
threads of a warp, in teams that each have one problem.
"""

from typing import Any

Number = Any
Matrix = Any


def select(condition: Any, chosen: Number, otherwise: Number) -> Number:
    """Lane by lane."""


def any_lane(condition: Any) -> Any:
    """The only way to branch on a number, so that all lanes take the same path."""


def high(value: Number) -> Number:
    """Rounded to double precision."""


def widened(value: Number, like: Number) -> Number:
    """In the precision of `like`."""


def inverse_root(value: Number) -> Number:
    """In the value's precision."""


# Lanes as adjacent columns.


def across(matrix: Matrix) -> Matrix:
    """The view whose entry [i, j] holds the columns from j on. It may reach past a row's end."""


def step(matrix: Matrix) -> Any:
    """How many columns an entry of `across(matrix)` holds: a power of two."""


def summed(value: Number, matrix: Matrix) -> Number:
    """The sum of the columns in an entry of `across(matrix)`."""


def below(matrix: Matrix, rows: int) -> Matrix:
    """The matrix that starts after this many rows."""


def address_of(matrix: Matrix) -> Any:
    """Of its first entry."""


# Threads that share a problem can also take rows, tiles or targets in turn. The CPU has one thread.


def turn(matrix: Matrix) -> Any:
    """This thread's number among those that share the matrix."""


def turns(matrix: Matrix) -> Any:
    """How many threads share it."""


def own(matrix: Matrix) -> Matrix:
    """The view in which each thread uses entries of its own, between two calls of `together`."""


def together(matrix: Matrix) -> None:
    """Wait until every thread is here, and has seen what the others wrote."""


def gathered(value: Number, matrix: Matrix) -> Number:
    """The sum over the threads that share the matrix."""


# The caller's arrays.


def view(array: Any, chosen: Any, like: Matrix) -> Matrix:
    """Of the chosen members, to be indexed by row and column."""


def copy_columns(source: Matrix, first: int, count: int, width: int, rows: Matrix, at: int) -> None:
    """`count` rows of the source, from `first` on, into the columns of `rows` from `at` on."""


def await_copies(rows: Matrix) -> None:
    """Until then, `copy_columns` may still be under way."""


def presence(source: Matrix, row: int) -> Number:
    """1, or 0 where a problem has fewer rows than others beside it. Those are copied as zeros."""


def prefetch(address: int) -> None:
    """A hint that this will be read."""
