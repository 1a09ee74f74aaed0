"""`solve_groups`: one regression for each label."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpulsq import solve_groups
from gpulsq.errors import MethodError, NonFiniteError, ShapeError
from tests.oracle import assert_each, assert_solves
from tests.problems import (
    DTYPES,
    FIELDS,
    FINITE,
    KINDS,
    METHODS,
    gaussian,
    member,
    part,
    row_weights,
    run,
)


def panel(kinds, k=None):
    """Shuffled rows of one group of each kind, beside groups of one row to most of the data."""
    sizes = [(kind, 9 + 2 * i) for i, kind in enumerate(kinds)]
    sizes += [("good", n) for n in (1, 2, 3, 4, 500)]
    pairs = [member(kind, n, k, seed) for seed, (kind, n) in enumerate(sizes)]
    A, b = (np.concatenate(pieces) for pieces in zip(*pairs, strict=True))
    labels = np.repeat(40 - 7 * np.arange(len(sizes)), [n for _, n in sizes])
    order = np.random.default_rng(0).permutation(len(A))
    return A[order], b[order], labels[order]


def assert_groups(solution, A, b, labels, weights=None, keys=None, **options):
    assert_array_equal(solution.keys, np.unique(labels))

    def group(key):
        rows, index = labels == key, np.searchsorted(solution.keys, key)
        own = None if weights is None else weights[rows]
        return key, part(solution, index), A[rows], b[rows], own

    assert_each(map(group, solution.keys if keys is None else keys), **options)


@pytest.mark.parametrize("copies", [1, 200])
@pytest.mark.parametrize("k", [None, 2])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("missing", ["propagate", "drop"])
def test_every_group_of_a_mixed_panel(device, missing, weighted, k, copies):
    kinds = KINDS if missing == "propagate" else (*FINITE, "NaN in A", "NaN in b")
    A, b, labels = panel(kinds, k)
    keys = np.unique(labels) + 1000 * (copies - 1)
    labels = np.concatenate([labels + 1000 * copy for copy in range(copies)])
    A, b = np.concatenate([A] * copies), np.concatenate([b] * copies)
    options = {"weights": row_weights(len(A)) if weighted else None, "missing": missing}
    solution = run(device, solve_groups, A, b, labels, **options)
    assert_groups(solution, A, b, labels, keys=keys, **options)


def test_weights_for_each_target(device):
    A, b, labels = panel(FINITE, 2)
    weights = row_weights(b.shape)
    assert_groups(run(device, solve_groups, A, b, labels, weights=weights), A, b, labels, weights)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_types_and_ridge(device, dtype, ridge):
    A, b, labels = gaussian((50, 4), dtype), gaussian(50, dtype, 1), np.arange(50) ** 2 % 7
    solution = run(device, solve_groups, A, b, labels, ridge=ridge)
    assert solution.x.dtype == dtype
    assert_groups(solution, A, b, labels, ridge=ridge)


LABELS = {
    "text": np.array(["pear", "apple", "Zoë", ""]),
    "objects": np.array(["pear", "apple", "fig", "date"], dtype=object),
    "bytes": np.array([b"b", b"a", b"ab", b"c"]),
    "floats": np.array([0.5, -1e300, 0.25, 3.0]),
    "booleans": np.array([True, False, True, True]),
    "dates": np.array(["2024-03-01", "1969-01-01", "2024-02-29", "2100-01-01"], "datetime64[D]"),
    "int8 extremes": np.array([127, -128, 0, 5], np.int8),
    "int64 extremes": np.array([2**63 - 1, -(2**63), 0, 2**63 - 2]),
    "uint64 extremes": np.array([2**64 - 1, 2**64 - 3, 2**64 - 2, 2**64 - 9], np.uint64),
}


@pytest.mark.parametrize("name", LABELS)
def test_labels_of_any_type(name):
    A, b, labels = gaussian((40, 4)), gaussian(40, seed=1), np.tile(LABELS[name], 10)
    solution = solve_groups(A, b, labels)
    assert solution.keys.dtype == labels.dtype
    assert_groups(solution, A, b, labels)


def test_lists():
    solution = solve_groups([[1], [1], [1]], [1, 5, 3], ["b", "a", "b"])
    assert list(solution.keys) == ["a", "b"]
    assert_allclose(solution.x, [[5], [2]])


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_forced_method(device, method):
    A, b, labels = gaussian((60, 4)), gaussian(60, seed=1), np.arange(60) % 3
    solution = run(device, solve_groups, A, b, labels, method=method)
    assert_groups(solution, A, b, labels)
    if method != "svd":
        A[labels == 1, 0] = 0
        with pytest.raises(MethodError):
            run(device, solve_groups, A, b, labels, method=method)


def test_precise(device):
    A, b = member("kappa 1e5", 60)
    labels = np.arange(60) % 3
    assert_groups(run(device, solve_groups, A, b, labels, precise=True), A, b, labels, error=2e-15)


def test_a_group_with_no_rows_left_keeps_its_key(device):
    A, b, labels = gaussian((30, 4)), gaussian(30, seed=1), np.arange(30) % 3
    b[labels == 0] = np.nan
    options = {"weights": 1.0 * (labels != 1), "missing": "drop"}
    solution = run(device, solve_groups, A, b, labels, **options)
    assert_array_equal(solution.rank, [0, 0, 4])
    assert_groups(solution, A, b, labels, **options)


def test_no_rows(device):
    solution = run(device, solve_groups, np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    assert (solution.x.shape, solution.keys.shape, solution.ok.shape) == ((0, 4), (0,), (0,))


def test_the_same_call_gives_the_same_bits(device):
    A, b = member("offset", 150_000)
    labels = np.random.default_rng(0).geometric(0.05, len(A))
    first, second = (run(device, solve_groups, A, b, labels) for _ in range(2))
    for name in FIELDS:
        assert_array_equal(getattr(first, name), getattr(second, name))


def test_a_non_finite_entry_is_named_by_its_row_in_the_input(device):
    A, b = gaussian((50, 4)), gaussian(50)
    A[37, 2] = np.nan
    with pytest.raises(NonFiniteError, match=r"\bA\b.*\b37\b.*\b2\b"):
        run(device, solve_groups, A, b, np.arange(50) % 3)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "labels_shape"),
    [((9, 2), (9,), (8,)), ((9, 2), (8,), (9,)), ((9, 2), (9,), ()), ((3, 9, 2), (3, 9), (9,))],
)
def test_mismatched_shapes(device, a_shape, b_shape, labels_shape):
    with pytest.raises(ShapeError):
        run(device, solve_groups, np.ones(a_shape), np.ones(b_shape), np.ones(labels_shape, int))


@pytest.mark.parametrize("huge", [[0], [0, 1]])
def test_some_targets_of_a_group_that_has_no_other_of_its_size(device, huge):
    A, b, labels = gaussian((60, 2)), gaussian((60, 3), seed=1), np.repeat([0, 1], [10, 50])
    b[:, huge] *= 1e70
    assert_solves(part(run(device, solve_groups, A, b, labels), 0), A[:10], b[:10])
