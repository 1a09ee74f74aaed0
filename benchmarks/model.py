"""What a benchmark is made of: data, contenders, a target and a floor."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

BLOCK_NUMBERS = 1 << 18


def row_blocks(rows, width):
    """Slices of rows small enough that work on one needs no memory to speak of."""
    step = max(256, BLOCK_NUMBERS // width)
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]


def unchanged(value):
    return value


def to_host(array):
    """A NumPy, CuPy, torch or JAX array as a NumPy array."""
    if hasattr(array, "cpu"):
        array = array.cpu()
    return np.asarray(array.get() if hasattr(array, "get") else array)


@dataclass
class Data:
    """A job's inputs, and the right answer for a sample of its problems."""

    A: Any
    b: Any
    # One row of coefficients for each sampled problem, and that problem's column norms.
    expected: np.ndarray
    units: np.ndarray
    # Takes a contender's whole x to the rows of `expected`.
    sample: Callable[[Any], Any] = unchanged
    options: dict = field(default_factory=dict)
    # The same job without its singular members.
    regular: "Data | None" = None

    @property
    def nbytes(self):
        arrays = self.A, self.b, *self.options.values()
        return sum(getattr(array, "nbytes", 0) for array in arrays)

    def error(self, x):
        """The largest relative error of any sampled problem, with its columns scaled."""
        difference = to_host(self.sample(x)).reshape(self.expected.shape) - self.expected
        with np.errstate(all="ignore"):
            size = np.linalg.norm(self.units * self.expected, axis=-1)
            errors = np.linalg.norm(self.units * difference, axis=-1) / np.where(size, size, 1)
        return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


class Call(NamedTuple):
    """The work that is timed, and how to read x from what it returns."""

    run: Callable[[], Any]
    x: Callable[[Any], Any] = unchanged


@dataclass(frozen=True)
class Contender:
    """`prepare` does the untimed imports and conversions. An aside is shown but is not a peer."""

    name: str
    prepare: Callable[[Data], Call]
    role: Literal["ours", "peer", "aside"] = "peer"
    # Picks the data that this contender runs on and is checked against.
    data: Callable[[Data], Data] = unchanged
    # On a GPU, contenders that need different libraries run in different processes.
    library: str = "cupy"


@dataclass(frozen=True)
class Target:
    """Be `speedup` times as fast as the fastest of `against`: by default, the correct peers."""

    speedup: float
    against: tuple[str, ...] = ()


@dataclass(frozen=True)
class Case:
    """One row of the table. `build` and `flops` take the sizes in `shape` as their arguments."""

    name: str
    build: Callable[..., Data]
    # The first size is the one that `--scale` multiplies.
    shape: tuple[int, ...]
    toy: tuple[int, ...]
    contenders: tuple[Contender, ...]
    flops: Callable[..., float]
    targets: tuple[Target, ...] = ()
    # The errors above which a peer's answer, and then ours, counts as wrong.
    tolerance: float = 1e-4
    our_tolerance: float = 1e-6
    # The workspace allowed, in bytes, as a function of the size of the input.
    workspace: Callable[[int], float] | None = None
    # On a GPU, the time allowed, as a multiple of the time to read the input once.
    most_reads: float | None = None

    def sizes(self, toy=False, scale=1.0):
        first, *rest = self.toy if toy else self.shape
        return (round(first * scale), *rest)

    def allowed_error(self, contender):
        return self.our_tolerance if contender.role == "ours" else self.tolerance
