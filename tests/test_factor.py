"""`factor` and `pinv`: one factorization that serves many questions."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpulsq
from gpulsq import factor, pinv
from gpulsq.errors import InputError, MethodError, NonFiniteError, ShapeError
from tests.oracle import assert_each, assert_solves, exact, scaled_error, scaled_kappa
from tests.problems import (
    DTYPES,
    FINITE,
    METHODS,
    call,
    dummies,
    fetch,
    gaussian,
    in_units,
    low_rank,
    mixed_stack,
    part,
    row_weights,
    run,
    target,
    with_spectrum,
)

MATRICES = {
    "good": gaussian((30, 4)),
    "kappa 1e5": with_spectrum(30, 4, 1e5),
    "kappa 1e9": with_spectrum(30, 4, 1e9),
    "singular": low_rank(30, 4, 2),
    "wide": gaussian((3, 7)),
    "float32": with_spectrum(30, 4, 1e3, "float32"),
    "complex": with_spectrum(30, 4, 1e5, complex),
}


@pytest.mark.parametrize("option", [None, "weights", "ridge"])
@pytest.mark.parametrize("name", MATRICES)
def test_one_factor_solves_many_targets(device, name, option):
    A = MATRICES[name]
    options = {option: {"weights": row_weights(len(A)), "ridge": 0.01}[option]} if option else {}
    factored = call(device, factor, A, **options)
    for k in (None, 3, None):
        b = target(A, 1, k)
        solution = run(device, factored.solve, b)
        assert_solves(solution, A, b, **options)
        assert fetch(device, factored.rank) == solution.rank
        fit = fetch(device, call(device, factored.project, b))
        terms = np.abs(A) @ np.abs(solution.x)
        assert_allclose(fit, A @ solution.x, rtol=0, atol=100 * np.finfo(A.dtype).eps * terms.max())


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_forced_method(device, method):
    A, b = MATRICES["good"], gaussian(30, seed=1)
    solution = run(device, call(device, factor, A, method=method).solve, b)
    assert_solves(solution, A, b)


@pytest.mark.parametrize("method", ["normal", "qr"])
def test_a_forced_method_refuses_a_singular_matrix(device, method):
    with pytest.raises(MethodError):
        call(device, factor, MATRICES["singular"], method=method)


def test_precise(device):
    A = MATRICES["kappa 1e9"]
    b = target(A, 1)
    assert_solves(run(device, call(device, factor, A, precise=True).solve, b), A, b, error=2e-15)


def test_cond(device):
    A = in_units(MATRICES["kappa 1e5"], 9)
    assert 0.1 < fetch(device, call(device, factor, A).cond) / scaled_kappa(A) < 10
    assert np.isinf(fetch(device, call(device, factor, MATRICES["singular"]).cond))


@pytest.mark.parametrize("missing", ["drop", "propagate"])
@pytest.mark.parametrize("spoiled", ["A", "b", "Ab"])
def test_missing_values(device, missing, spoiled):
    A, b = gaussian((30, 4)), gaussian((30, 2), seed=1)
    if "A" in spoiled:
        A[3, 1] = np.nan
    if "b" in spoiled:
        b[8, 1] = np.nan
    solution = run(device, call(device, factor, A, missing=missing).solve, b)
    assert_solves(solution, A, b, missing=missing)


def test_a_bad_target_leaves_the_factor_usable(device):
    A, b = MATRICES["good"], gaussian(30, seed=1)
    factored = call(device, factor, A)
    with pytest.raises(ShapeError):
        call(device, factored.solve, b[:29])
    with pytest.raises(NonFiniteError):
        call(device, factored.solve, np.full(30, np.nan))
    assert_solves(run(device, factored.solve, b), A, b)


@pytest.mark.parametrize(
    ("a_type", "b_type"), [("float64", "complex128"), ("float32", "float64"), ("float64", "int32")]
)
def test_a_target_of_another_type(device, a_type, b_type):
    A, b = gaussian((30, 4), a_type), gaussian(30, b_type, seed=1)
    solution = run(device, call(device, factor, A).solve, b)
    assert solution.x.dtype == np.result_type(a_type, b_type)
    assert_solves(solution, A, b)


@pytest.mark.parametrize("k", [None, 2])
def test_a_stack(device, k):
    A, b = mixed_stack(FINITE, k=k)
    factored = call(device, factor, A)
    solution = run(device, factored.solve, b)
    assert_each((kind, part(solution, i), A[i], b[i], None) for i, kind in enumerate(FINITE))
    assert_array_equal(fetch(device, factored.rank), solution.rank)
    assert fetch(device, call(device, factored.project, b)).shape == b.shape


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("stacked", [False, True])
def test_the_svd_is_accurate_on_every_route(device, name, stacked):
    A = np.stack([MATRICES[name], MATRICES[name][::-1]]) if stacked else MATRICES[name]
    U, s, Vh = (fetch(device, piece) for piece in call(device, factor, A).svd())
    assert (U.dtype, s.dtype, Vh.dtype) == (A.dtype, A.real.dtype, A.dtype)
    tolerance = 200 * np.finfo(A.dtype).eps
    assert np.abs((U * s[..., None, :]) @ Vh - A).max() <= tolerance * s.max()
    assert np.abs(U.conj().mT @ U - np.eye(s.shape[-1])).max() <= tolerance


def test_the_null_space_leaves_out_a_tiny_independent_column(device):
    A = np.column_stack([dummies(200, 3)[0], 1e-12 * gaussian(200)])
    N = fetch(device, call(device, factor, A).null_space())
    assert_allclose(N * np.sign(N[0]), np.array([[1, -1, -1, -1, 0]]).T / 2, atol=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(9, 4), (4, 4), (3, 8), (2, 3, 9, 4), (0, 3), (3, 0), (0, 5, 2)])
def test_pinv_matches_numpy(device, shape, dtype):
    A = gaussian(shape, dtype)
    P = fetch(device, call(device, pinv, A))
    assert_allclose(P, np.linalg.pinv(A), atol=1000 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("name", ["good", "kappa 1e5", "kappa 1e9"])
def test_the_accuracy_of_pinv_does_not_depend_on_the_units(device, name):
    A = in_units(MATRICES[name], 12)
    P = fetch(device, call(device, pinv, A))
    assert scaled_error(A, np.eye(30), P, exact(A, np.eye(30)).x) <= 1e-14 * scaled_kappa(A)


@pytest.mark.parametrize("rcond", [1e-6, 1e-2])
def test_an_explicit_rcond(device, rcond):
    A = gaussian((20, 4)) * [1, 1e-1, 1e-4, 1e-8]
    expected = np.linalg.pinv(A, rcond=rcond)
    P = fetch(device, call(device, pinv, A, rcond=rcond))
    assert_allclose(P, expected, atol=1e-10 * np.abs(expected).max())
    rank = fetch(device, call(device, factor, A, rcond=rcond).rank)
    assert rank == np.linalg.matrix_rank(A, rtol=rcond)


def test_the_null_space_among_columns_in_many_units(device):
    A = gaussian((50, 6)) * [1e-10, 1e9, 1, 3, 1e5, 1e-4]
    A[:, 3] = A[:, 2]
    null = device.get(factor(device.put(A)).null_space())
    assert_allclose(np.abs(null[:, 0]), np.array([0, 0, 1, 1, 0, 0]) / 2**0.5, atol=1e-14)


@pytest.mark.parametrize("shape", [(20, 3), (3000, 100)])
def test_a_factor_pickles(shape):
    A, b = gaussian(shape), gaussian(shape[0], seed=1)
    found = factor(A)
    found.null_space()
    assert_array_equal(pickle.loads(pickle.dumps(found)).solve(b).x, found.solve(b).x)


CHANGES = {
    "an entry": lambda A: A.__setitem__((3, 1), 9.0),
    "a column's sign": lambda A: A.__setitem__((slice(None), 1), -A[:, 1]),
    "the order of two rows": lambda A: A.__setitem__(slice(0, 2), A[1::-1].copy()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_large_matrix_is_watched_for_changes(device, monkeypatch, change):
    monkeypatch.setattr("gpulsq.decompositions.factor.COPIED_BYTES", 0)
    monkeypatch.setattr("gpulsq.solvers.fingerprint.COPIED_BYTES", 0)
    monkeypatch.setattr("gpulsq.solvers.small.solve", lambda *arguments: None)
    host, b = np.round(4 * gaussian((60, 5))), gaussian(60, seed=1)
    A = device.xp.array(host)
    factored = factor(A)
    assert_solves(run(device, factored.solve, b), host, b)
    saved = pickle.dumps(factored) if device.name == "numpy" else None
    CHANGES[change](A)
    with pytest.raises(InputError, match="has changed"):
        call(device, factored.solve, b)
    if saved:
        assert_solves(pickle.loads(saved).solve(b), host, b)


def test_a_series_with_another_index_is_refused():
    frame = pd.DataFrame({"x": [1.0, 2, 4], "y": [2.0, 4, 8]})
    factor = gpulsq.factor(frame[["x"]])
    for b in (frame.y, frame.y.to_numpy(), frame.y.astype("Int8")):
        assert_allclose(factor.solve(b).x, [2])
    for method in (factor.solve, factor.project):
        with pytest.raises(gpulsq.InputError, match="indexes of A and b differ"):
            method(frame.y[::-1])
