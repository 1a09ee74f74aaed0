"""Which columns count as dependent, above all in single precision."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gpulsq
from tests.problems import call, fetch, gaussian, low_rank, run


def with_ones(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns]).astype(np.float32)


def shares(order):
    parts = np.abs(gaussian((600, 200), "float32")).copy(order)
    return with_ones(parts / parts.sum(axis=1, keepdims=True))


def layer_normed(order):
    X = gaussian((1200, 768), "float32").copy(order)
    return (X - X.mean(axis=1, keepdims=True)) / X.std(axis=1, keepdims=True)


@pytest.mark.parametrize("order", "CF")  # which decides how NumPy's sums round
@pytest.mark.parametrize("build", [shares, layer_normed])
def test_many_columns_that_are_dependent_but_for_rounding(build, order):
    A = build(order)
    assert gpulsq.solve(A, gaussian(len(A), "float32", seed=1)).rank == A.shape[1] - 1


@given(st.integers(2, 12), st.integers(1, 11), st.integers(0, 99))
def test_storing_a_matrix_in_single_precision_never_raises_its_rank(columns, rank, seed):
    rank = min(rank, columns - 1)
    A = (gaussian((30, rank), seed=seed) @ gaussian((rank, columns), seed=seed + 1)).astype("f")
    assert gpulsq.solve(A, gaussian(30, "float32")).rank == rank


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_stack_of_long_members_of_two_ranks(device, dtype):
    A = np.stack([low_rank(1024, 4, rank, dtype) for rank in (3, 2)])
    b, expected = gaussian((2, 1024), dtype, seed=5), np.linalg.pinv(A, rtol=1e-10)
    assert_allclose(fetch(device, call(device, gpulsq.pinv, A)), expected, atol=1e-14)
    assert_allclose(
        run(device, gpulsq.solve, A, b).x, np.einsum("mij,mj->mi", expected, b), atol=1e-13
    )
