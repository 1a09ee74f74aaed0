"""`lstsq` as a replacement for `numpy.linalg.lstsq`."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpulsq import lstsq
from tests.problems import DTYPES, call, fetch, gaussian, low_rank, with_spectrum


def assert_same(found, expected, tolerance=1e-10):
    assert len(found) == 4
    for name, ours, theirs in zip(("x", "residuals", "rank", "s"), found, expected, strict=True):
        assert np.shape(ours) == np.shape(theirs), name
        assert name == "rank" or ours.dtype == theirs.dtype, name
        size = np.abs(theirs).max(initial=0)
        assert_allclose(ours, theirs, rtol=0, atol=tolerance * size, err_msg=name)


def on_host(device, *args, **options):
    return [fetch(device, value) for value in call(device, lstsq, *args, **options)]


def test_the_signature():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(lstsq) == parameters(np.linalg.lstsq)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("targets", [(), (1,), (3,), (0,)])
@pytest.mark.parametrize(
    ("n", "d", "rank"),
    [(20, 4, 4), (4, 4, 4), (3, 7, 3), (20, 4, 2), (5, 2, 0), (0, 3, 0), (4, 0, 0), (0, 0, 0)],
)
def test_the_four_results(device, n, d, rank, targets, dtype):
    A, b = low_rank(n, d, rank, dtype), gaussian((n, *targets), dtype, seed=5)
    single = np.finfo(dtype).bits == 32
    assert_same(on_host(device, A, b), np.linalg.lstsq(A, b), 1e-5 if single else 1e-10)


def test_lists_of_integers():
    A, b = [[1, 0], [1, 1], [1, 2], [1, 3]], [-1, 0, 1, 3]
    assert_same(lstsq(A, b), np.linalg.lstsq(A, b))


@pytest.mark.parametrize("rcond", [-1, 0, 1e-10, 1e-6, 1e-3, 0.5, 1, 2])
@pytest.mark.parametrize("transpose", [False, True])
def test_an_explicit_rcond(device, rcond, transpose):
    A = gaussian((20, 4)) * [1, 1e-2, 1e-5, 1e-8]
    A = A.T if transpose else A
    b = gaussian(len(A), seed=1)
    assert_same(on_host(device, A, b, rcond=rcond), np.linalg.lstsq(A, b, rcond=rcond), 1e-6)


@pytest.mark.parametrize("kappa", [50, 1e4, 1e6, 1e9])
def test_small_singular_values_are_as_accurate_as_numpys(device, kappa):
    A = with_spectrum(50, 5, kappa)
    s = on_host(device, A, gaussian(50))[3]
    assert_allclose(s, np.linalg.svd(A, compute_uv=False), rtol=0, atol=1e-13 * s[0])


@pytest.mark.parametrize("targets", [(), (2,)])
def test_a_stack(device, targets):
    A, b = gaussian((3, 10, 4)), gaussian((3, 10, *targets), seed=1)
    found = on_host(device, A, b)
    for i in range(3):
        x, residuals, rank, s = (value[i] for value in found)
        assert_same((x, np.atleast_1d(residuals), rank, s), np.linalg.lstsq(A[i], b[i]))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.ones(4), np.ones(4)),
        (np.ones((4, 2)), np.ones(5)),
        (np.ones((4, 2)), np.ones((5, 2))),
        (np.ones((4, 2)), 1.0),
        (np.full((4, 2), "a"), np.ones(4)),
        ([[1, 2], [3]], [1, 2]),
    ],
    ids=["vector a", "short a", "short a, matrix b", "scalar b", "text", "ragged"],
)
def test_errors_are_caught_by_the_same_handlers(a, b):
    with pytest.raises((np.linalg.LinAlgError, TypeError, ValueError)) as theirs:
        np.linalg.lstsq(a, b)
    # NumPy's own subclasses of TypeError are private, so callers catch the built-in.
    with pytest.raises(TypeError if issubclass(theirs.type, TypeError) else theirs.type):
        lstsq(a, b)


def test_nan_in_the_matrix_is_a_linalg_error():
    with pytest.raises(np.linalg.LinAlgError):
        lstsq([[1.0, np.nan], [0, 1], [1, 1]], [1, 2, 3])
