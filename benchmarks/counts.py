"""What calls ask of a card, counted on the emulator: `python -m benchmarks.counts`.

These are counts, not times. Traffic is the card's memory that launches touch (each sector once in a
launch, and each matrix of a library call once), over the bytes of the inputs and of the result.
"""

import importlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gpulsq

SAMPLED = 20  # problems whose answers are compared with NumPy's

# The most launches, waits and traffic.
TALL, HARD_TALL, TARGETS = (12, 2, 2), (12, 2, 3), (20, 2, 2.5)
STACK, HARD_STACK, GROUPS = (8, 2, 1.5), (12, 2, 2.5), (30, 4, 5)
WINDOWS, ROBUST, TINY = (12, 2, 4), (30, 2, 3.5), (3, 2, math.inf)


class Call(NamedTuple):
    run: Callable
    arrays: tuple
    error_of: Callable  # the result's, against NumPy


class Costs(NamedTuple):
    launches: int
    waits: int
    traffic: float
    error: float


def costs_of(machine, call):
    """Without the self-test that comes with the first use of a card."""
    cupy = importlib.import_module("cupy")
    arrays = [cupy.asarray(array) for array in call.arrays]
    gpulsq.solve(cupy.eye(2), cupy.ones(2))
    machine.reset_counters()
    result = call.run(*arrays)
    least = result.nbytes + sum(array.nbytes for array in arrays)
    counted = machine.launches, machine.all_waits, machine.traffic / least
    return Costs(*counted, call.error_of(result.get()))


def _normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def _error(x, A, b):
    keep = ~np.isnan(b)
    if not keep.any():
        return 0.0 if np.isnan(x).all() else math.inf
    expected = np.linalg.lstsq(A[keep].astype(float), b[keep].astype(float))[0]
    return np.abs(x - expected).max() / np.abs(expected).max()


def _sample(count):
    return range(0, count, -(-count // SAMPLED))


def _solve(A, b, **options):
    return gpulsq.solve(A, b, **options).x


def _rows(n, d, dtype):
    A = _normal(n, d)
    return A.astype(dtype), (A.sum(axis=1) + _normal(n)).astype(dtype)


def tall(n, d, offset=0.0, trap=False, dtype=float):
    A = _normal(n, d) + offset
    if trap:
        A[:, 0], A[:, 1:5] = 1, np.eye(4)[np.random.default_rng(0).integers(4, size=n)]
    A, b = A.astype(dtype), (A @ _normal(d) + _normal(n)).astype(dtype)
    return Call(_solve, (A, b), lambda x: _error(x, A, b))


def targets(n, d, k, hidden=0.0, dtype=float):
    A, B = _normal(n, d).astype(dtype), _normal(n, k).astype(dtype)
    B[np.random.default_rng(0).random(B.shape) < hidden] = np.nan
    return Call(
        lambda A, B: _solve(A, B, missing="drop" if hidden else "raise"),
        (A, B),
        lambda x: np.max([_error(x[:, j], A, B[:, j]) for j in _sample(k)]),
    )


def stack(m, n, d, kappa=1.0, singular=0, dtype=float):
    A = (_normal(m, n, d) * np.geomspace(1, 1 / kappa, d)) @ np.linalg.qr(_normal(d, d))[0]
    A[:singular, :, 0] = A[:singular, :, -1]
    A, b = A.astype(dtype), (A.sum(axis=2) + 0.1 * _normal(m, n)).astype(dtype)
    return Call(_solve, (A, b), lambda x: np.max([_error(x[i], A[i], b[i]) for i in _sample(m)]))


def groups(n, d, size, dtype=float):
    (A, b), labels = _rows(n, d, dtype), np.random.default_rng(0).permutation(np.arange(n) // size)
    return Call(
        lambda *arrays: gpulsq.solve_groups(*arrays).x,
        (A, b, labels),
        lambda x: np.max([_error(x[g], A[labels == g], b[labels == g]) for g in _sample(len(x))]),
    )


def windows(n, d, window, dtype=float):
    (A, b), span = _rows(n, d, dtype), window or n
    ends = [end for end in _sample(n) if end >= (window or d)]
    rows = [slice(max(end + 1 - span, 0), end + 1) for end in ends]
    return Call(
        lambda A, b: gpulsq.solve_rolling(A, b, window).x,
        (A, b),
        lambda x: np.max([_error(x[own.stop - 1], A[own], b[own]) for own in rows]),
    )


def robust_errors(n, d, dtype=float):
    A, b = _rows(n, d, dtype)
    Q, R = np.linalg.qr(A.astype(float))
    scaled = (b - Q @ (Q.T @ b)) / (1 - (Q * Q).sum(axis=1))
    expected = np.linalg.norm(np.linalg.solve(R, Q.T * scaled), axis=1)
    return Call(
        lambda A, b: gpulsq.fit(A, b, intercept=False, cov="HC3").stderr,
        (A, b),
        lambda stderr: np.abs(stderr / expected - 1).max(),
    )


CALLS = {
    "60,000 x 32": (lambda: tall(60_000, 32), TALL),
    "the same in float32": (lambda: tall(60_000, 32, dtype="f4"), TALL),
    "the same with offsets": (lambda: tall(60_000, 32, offset=1800.0), HARD_TALL),
    "the same with the dummy trap": (lambda: tall(60_000, 32, trap=True), HARD_TALL),
    "500 x 40, 8000 targets": (lambda: targets(500, 40, 8000), TARGETS),
    "10,000 of 32 x 4": (lambda: stack(10_000, 32, 4), STACK),
    "the same at kappa 1e3, 1% singular": (lambda: stack(10_000, 32, 4, 1e3, 100), HARD_STACK),
    "2000 of 100 x 10": (lambda: stack(2000, 100, 10), STACK),
    "160 x 8, 5000 targets, 91% gaps": (lambda: targets(160, 8, 5000, hidden=0.91), HARD_STACK),
    "100,000 x 6 in groups of 100": (lambda: groups(100_000, 6, 100), GROUPS),
    "20,000 x 6, windows of 252": (lambda: windows(20_000, 6, 252), WINDOWS),
    "fit with HC3, 60,000 x 32": (lambda: robust_errors(60_000, 32), ROBUST),
    "100 x 5": (lambda: tall(100, 5), TINY),
    "the same, float32": (lambda: tall(100, 5, dtype="f4"), TINY),
}


def main():
    from tests import emulator

    machine = emulator.install()
    print("| call | launches | waits | traffic | error |\n|---|---|---|---|---|")
    for name, (build, _) in CALLS.items():
        launches, waits, traffic, error = costs_of(machine, build())
        print(f"| {name} | {launches} | {waits} | {traffic:.1f} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
