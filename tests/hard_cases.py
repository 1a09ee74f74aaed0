"""Kinds of input on which least-squares libraries have given wrong answers, in a few rows each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tests.oracle import exact, promise, scaled_error, scaled_kappa
from tests.problems import dummies, gaussian, low_rank, row_weights, target, with_spectrum

ROWS = 40
STEPS = np.arange(float(ROWS))
U, V, NOISE = gaussian((3, ROWS))


@dataclass(frozen=True)
class Hard:
    """The answer is the exact one, to the promised digits."""

    A: np.ndarray
    b: np.ndarray
    weights: np.ndarray | None = None
    ridge: float = 0.0

    @property
    def dtype(self):
        return self.A.dtype if self.A.dtype.kind in "fc" else np.dtype(float)

    @cached_property
    def expected(self):
        return exact(self.A, self.b, self.weights, self.ridge)

    @cached_property
    def plain(self):
        """The same problem in double precision, with the weights and the penalty in its rows."""
        weights = np.ones(len(self.A)) if self.weights is None else self.weights.astype(float)
        roots, columns = np.sqrt(weights[weights > 0]), self.A.shape[1]
        A, b = self.A[weights > 0] * roots[:, None], self.b[weights > 0] * roots
        return np.vstack([A, self.ridge**0.5 * np.eye(columns)]), np.append(b, np.zeros(columns))

    @property
    def kappa(self):
        """With unit columns. It is huge if they are dependent."""
        return scaled_kappa(self.plain[0]) if self.A.any() else np.inf

    def ignores_the_norm(self):
        """Whether `check` passes whichever coefficients count in the norm or the penalty."""
        return not self.ridge and self.expected.rank == self.A.shape[1]

    def check(self, x, rank, refined):
        """A route that is not `refined` promises the accuracy of a QR. `rank` may be None."""
        (A, b), expected = self.plain, self.expected
        kappa, allowed = scaled_kappa(A, expected.rank), promise(self.dtype).error
        if not refined:
            residual = np.hypot.reduce(np.abs(b - A @ expected.x)) / np.hypot.reduce(np.abs(b))
            allowed = max(allowed, 1e-15 * (kappa + kappa**2 * residual))
        assert rank in (None, expected.rank)
        assert scaled_error(A, b, x, expected.x) <= allowed


@dataclass(frozen=True)
class RoundedDependence(Hard):
    """The last column is `recipe` times the others, but for rounding, which must not be fitted."""

    recipe: tuple = ()

    def ignores_the_norm(self):
        return False

    def check(self, x, rank, refined):
        others = exact(self.A[:, :-1], self.b)
        shortest = exact(np.column_stack([np.eye(others.rank), self.recipe]), others.x).x
        assert rank in (None, others.rank)
        assert scaled_error(self.A, self.b, x, shortest) <= 1e-4


@dataclass(frozen=True)
class PastThePromise(Hard):
    """x has no digits to check, but fits at least as well as the first `columns` can alone."""

    columns: int = 6

    def ignores_the_norm(self):
        return True

    def check(self, x, rank, refined):
        fewer = exact(self.A[:, : self.columns], self.b, ridge=self.ridge)
        A, b = self.plain
        errors = np.delete(A @ x - b, len(self.A))  # an intercept may go unpenalised
        assert errors @ errors <= 1.1 * (fewer.rss + self.ridge * fewer.x @ fewer.x)


def with_ones(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def single(*arrays):
    return [array.astype(np.float32) for array in arrays]


def powers(rows, degree, low, high):
    t = np.linspace(low, high, rows)
    return np.vander(t, degree + 1, increasing=True), np.sin(t) + 0.1 * gaussian(rows)


def ill_conditioned(kappa, dtype="float64"):
    A = with_spectrum(ROWS, 4, kappa, dtype)
    return A, target(A)


def junk_at_weight_zero():
    A, b, weights = with_ones(U + 1e3, V), 1 + U + NOISE, row_weights(ROWS, decades=3)
    A[0, 1], A[1, 2], b[2], weights[:3] = np.nan, 1e300, np.nan, 0
    return Hard(A, b, weights)


DUMMIES, LEVEL = dummies(ROWS, 3)
YEARS = 2005 + STEPS % 20
PARABOLA = single(with_ones(YEARS, YEARS**2), 0.01 * (YEARS - 2015) ** 2 + 0.1 * NOISE)
HOURS = single(with_ones(1.7e9 + 270 * STEPS), STEPS / 13 + 0.1 * NOISE)
(CELSIUS,) = single(10 * U)
TEMPERATURES = single(with_ones(CELSIUS, CELSIUS + np.float32(273.15)), 1 + CELSIUS / 2 + NOISE)
FLAG = STEPS % 3 == 0
WIDE_TIMES = np.column_stack([1.7e9 + 1e6 * gaussian((5, 4)), gaussian((5, 8), seed=1)])

CASES = {
    "time stamps": Hard(with_ones(1.75e9 + 15 * STEPS), 10 + STEPS / 4),
    "a flag beside a huge column": Hard(with_ones(1e16 * (1 + STEPS / 39), FLAG), 2.0 + 5 * FLAG),
    "kappa 1e9": Hard(*ill_conditioned(1e9)),
    "huge": Hard(np.ldexp(with_ones(U, V), 660), np.ldexp(NOISE, 660)),
    "tiny": Hard(np.ldexp(with_ones(U, V), -660), np.ldexp(NOISE, -660)),
    "products that underflow": Hard(np.ldexp(with_ones(U, V), -150), np.ldexp(NOISE, -980)),
    "small integers": Hard(
        with_ones(3 * STEPS, 127 - STEPS % 7).astype(np.int8), (90 + 9 * U).astype(np.int8)
    ),
    "junk at weight zero": junk_at_weight_zero(),
    "dummy trap": Hard(DUMMIES, LEVEL + 1.0 + NOISE),
    "dummy trap and a tiny column": Hard(np.column_stack([DUMMIES, 1e-12 * U]), LEVEL + 3 * U),
    "dummy trap, weights and a ridge": Hard(DUMMIES, LEVEL + NOISE, row_weights(ROWS), 1e-6),
    "repeated column": Hard(np.column_stack([U, V, U]), 4 * U - V),
    "all zero": Hard(np.zeros((6, 3)), np.ones(6)),
    "one row": Hard(np.array([[1.0, 10.0]]), np.array([101.0])),
    "wide and singular": Hard(low_rank(5, 9, 2), NOISE[:5]),
    "wide, with Unix times and a repeated row": Hard(WIDE_TIMES[[0, 1, 2, 3, 4, 0]], NOISE[:6]),
    "complex": Hard(*ill_conditioned(1e3, "complex128")),
    "float32 years and their squares": Hard(*PARABOLA),
    "float32 years and a ridge": Hard(*PARABOLA, ridge=1e-9),
    "float32 years among other columns": Hard(
        *single(with_ones(YEARS, YEARS**2, gaussian((ROWS, 12), seed=1)), PARABOLA[1])
    ),
    "float32 Unix times": Hard(*HOURS),
    "float32 Unix times and a ridge": Hard(*HOURS, ridge=1e-9),
    "float32 Celsius and Kelvin": RoundedDependence(*TEMPERATURES, recipe=(273.15, 1)),
    "float32 Celsius and Kelvin, and a ridge": Hard(*TEMPERATURES, ridge=1e-9),
    "powers to 30 on 20 rows": PastThePromise(*powers(20, 30, 0, 10)),
    "powers to 22 and a ridge": PastThePromise(*powers(30, 22, 0, 10), ridge=1e-6),
    "float32 powers": PastThePromise(*single(*powers(12, 16, 0, 10))),
    "float32 powers and a ridge": PastThePromise(
        *single(*powers(16, 17, 5, 6)), ridge=1e-12, columns=2
    ),
}
