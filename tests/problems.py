"""Least-squares problems with known properties, and the way to run one on a device."""

from types import SimpleNamespace

import numpy as np

METHODS = ("auto", "normal", "qr", "svd")
DTYPES = ("float64", "float32", "complex128", "complex64")
FIELDS = ("x", "rank", "rss", "cond", "method", "ok")


def gaussian(shape, dtype="float64", seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def _wide(dtype):
    return np.result_type(dtype, np.float64)


def with_spectrum(n, d, kappa, dtype="float64", seed=0):
    """A matrix whose condition number is close to `kappa` after its columns are scaled."""
    A = gaussian((n, d), _wide(dtype), seed)
    # Scaling the columns moves the spectrum, so the two steps alternate until they agree.
    for _ in range(6):
        U, _, Vh = np.linalg.svd(A, full_matrices=False)
        A = (U * np.geomspace(1, 1 / kappa, min(n, d))) @ Vh
        A /= np.linalg.norm(A, axis=0)
    return A.astype(dtype)


def target(A, residual=0.1, k=None, seed=0):
    """A x plus a part orthogonal to the columns of A and `residual` times as long."""
    n, d = A.shape
    wide = A.astype(_wide(A.dtype))
    wide = wide / column_norms(wide)
    b = wide @ gaussian((d, k or 1), wide.dtype, seed + 1000)
    if n > d:
        Q = np.linalg.qr(wide)[0]
        r = gaussian(b.shape, wide.dtype, seed + 2000)
        for _ in range(2):
            r -= Q @ (Q.conj().T @ r)
        b += r * (residual * np.linalg.norm(b, axis=0) / np.linalg.norm(r, axis=0))
    return (b if k else b[:, 0]).astype(A.dtype)


def in_units(A, decades, seed=0):
    """A with its columns' sizes spread over 10^-decades to 10^decades."""
    units = np.random.default_rng(seed).permutation(np.logspace(-decades, decades, A.shape[-1]))
    return (A * units).astype(A.dtype)


def low_rank(n, d, rank, dtype="float64", seed=0):
    """A product of small integers, so that the dependence survives storage exactly."""
    left, right = (
        np.round(3 * gaussian(shape, dtype, seed + i))
        for i, shape in enumerate([(n, rank), (rank, d)])
    )
    return left @ right


def dummies(n, levels):
    """An intercept beside one indicator for every level, and each row's level."""
    level = np.arange(n) % levels
    return np.column_stack([np.ones(n), np.eye(levels)[level]]), level


def row_weights(shape, decades=1, seed=0):
    """Positive weights, of which about a tenth are then set to zero."""
    rng = np.random.default_rng(seed + 3000)
    return 10 ** rng.uniform(-decades, decades, shape) * (rng.random(shape) > 0.1)


def column_norms(A):
    """The norms of the columns without overflow; a zero column counts as the largest."""
    norms = np.hypot.reduce(np.abs(A).astype(np.float64), axis=0, initial=0.0)
    return np.where(norms > 0, norms, norms.max(initial=0) or 1.0)


REGULAR = ("good", "offset", "kappa 1e5", "kappa 1e9", "units")
SINGULAR = ("zero column", "duplicate", "dummies", "zero")
EXTREME = ("huge", "tiny")
NON_FINITE = ("NaN in A", "NaN in b", "Inf in A", "Inf in b")
FINITE = REGULAR + SINGULAR + EXTREME
KINDS = FINITE + NON_FINITE


def member(kind, n, k=None, seed=0):
    """One n x 4 problem of the named kind. All share a width, so kernels compile once."""
    A = gaussian((n, 4), seed=seed)
    if kind == "offset":
        A += 1e3
        A[:, 0] = 1
    elif kind.startswith("kappa"):
        A = with_spectrum(n, 4, float(kind.split()[1]), seed=seed)
    elif kind == "units":
        A = in_units(A, 8, seed)
    elif kind == "zero column":
        A[:, 0] = 0
    elif kind == "duplicate":
        A[:, 3] = A[:, 1]
    elif kind == "dummies":
        A = dummies(n, 3)[0]
    elif kind == "zero":
        A[:] = 0
    b = gaussian((n, k) if k else n, seed=seed + 500)
    if kind in EXTREME:
        scale = 2.0 ** (660 if kind == "huge" else -660)
        A, b = A * scale, b * scale
    elif kind in NON_FINITE:
        spoiled = (A if kind.endswith("A") else b).reshape(n, -1)
        spoiled[n // 2, -1] = np.nan if kind.startswith("NaN") else np.inf
    return A, b


def mixed_stack(kinds=KINDS, n=16, k=None):
    pairs = [member(kind, n, k, seed) for seed, kind in enumerate(kinds)]
    return np.stack([A for A, _ in pairs]), np.stack([b for _, b in pairs])


def fetch(device, value):
    """`value` as a NumPy array, whether it is on the device or is a host value already."""
    on_host = isinstance(value, np.ndarray | np.generic | int | float | str)
    return np.asarray(value if on_host else device.get(value))


def call(device, function, *args, **options):
    """Call `function` with each numeric array moved to the device."""

    def put(value):
        numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        return device.put(value) if numeric else value

    return function(*map(put, args), **{name: put(value) for name, value in options.items()})


def run(device, function, *args, **options):
    """Like `call`, for a function that returns a Solution: its fields, back on the host."""
    solution = call(device, function, *args, **options)
    fields = {name: getattr(solution, name) for name in FIELDS}
    if getattr(solution, "keys", None) is not None:
        fields["keys"] = solution.keys
    return SimpleNamespace(**{name: fetch(device, value) for name, value in fields.items()})


def part(solution, index):
    """The fields of one member of a batch."""
    return SimpleNamespace(**{name: getattr(solution, name)[index] for name in FIELDS})
