"""Shapes, types and layouts that are accepted, and the errors for those that are not."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from gpulsq import factor, lstsq, pinv, solve
from gpulsq.errors import InputError, InputTypeError, ShapeError
from tests.oracle import assert_solves, exact
from tests.problems import METHODS, gaussian, low_rank, row_weights, run, with_spectrum

A, b = gaussian((12, 3)), gaussian(12, seed=1)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "batch", "targets"),
    [
        ((6, 3), (6,), (), ()),
        ((6, 3), (6, 1), (), (1,)),
        ((6, 3), (6, 6), (), (6,)),
        ((2, 6, 3), (6,), (2,), ()),
        ((2, 6, 3), (2, 6), (2,), ()),
        ((2, 6, 3), (1, 6), (2,), ()),
        ((1, 6, 3), (5, 6), (5,), ()),
        ((2, 6, 3), (2, 6, 4), (2,), (4,)),
        ((2, 6, 3), (1, 6, 4), (2,), (4,)),
        ((6, 3), (5, 6, 4), (5,), (4,)),
        ((2, 1, 6, 3), (1, 5, 6), (2, 5), ()),
        ((2, 1, 6, 3), (1, 5, 6, 4), (2, 5), (4,)),
        ((2, 5, 6, 3), (6, 4), (2, 5), (4,)),
        ((2, 6, 3), (5, 1, 6, 4), (5, 2), (4,)),
        ((2, 3, 6), (2, 3), (2,), ()),
        ((0, 6, 3), (0, 6), (0,), ()),
        ((2, 0, 3), (2, 0), (2,), ()),
        ((2, 6, 0), (2, 6), (2,), ()),
        ((2, 6, 3), (2, 6, 0), (2,), (0,)),
    ],
)
def test_shapes(device, a_shape, b_shape, batch, targets):
    A, b = gaussian(a_shape), gaussian(b_shape, seed=1)
    solution = run(device, solve, A, b)
    assert solution.x.shape == (*batch, a_shape[-1], *targets)
    assert solution.rss.shape == solution.ok.shape == batch + targets
    assert solution.rank.shape == solution.cond.shape == solution.method.shape == batch
    expected = np.linalg.pinv(A) @ (b if targets else b[..., None])
    if not a_shape[-2]:
        expected[...] = np.nan
    assert_allclose(solution.x, expected if targets else expected[..., 0], atol=1e-10)


@pytest.mark.parametrize(
    ("a_type", "b_type", "result"),
    [
        ("float32", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("float64", "float32", "float64"),
        ("complex64", "float32", "complex64"),
        ("float32", "complex64", "complex64"),
        ("complex64", "float64", "complex128"),
        ("float64", "complex128", "complex128"),
        ("int64", "int64", "float64"),
        ("int8", "uint8", "float64"),
        ("bool", "bool", "float64"),
        ("int32", "float32", "float64"),
    ],
)
def test_types(device, a_type, b_type, result):
    def make(shape, dtype, seed):
        if np.dtype(dtype).kind in "fc":
            return gaussian(shape, dtype, seed)
        return np.random.default_rng(seed).integers(0, 2 if dtype == "bool" else 127, shape, dtype)

    A, b = make((12, 3), a_type, 0), make(12, b_type, 1)
    solution = run(device, solve, A, b)
    assert solution.x.dtype == result
    assert (solution.rank.dtype.kind, solution.ok.dtype.kind) == ("i", "b")
    assert solution.rss.dtype == solution.x.real.dtype
    assert_solves(solution, A.astype(result), b.astype(result))


def test_weights_and_ridge_do_not_widen_the_result(device):
    solution = run(device, solve, A.astype("f4"), b.astype("f4"), weights=np.ones(12), ridge=0.1)
    assert solution.x.dtype == np.float32


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = {
    "list": np.ndarray.tolist,
    "Fortran order": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "big-endian": lambda array: array.astype(">f8"),
    "unaligned": unaligned,
    "masked, nothing hidden": np.ma.masked_array,
}


@pytest.mark.parametrize("kappa", [3, 1e9])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, kappa):
    A, weights, lay_out = with_spectrum(12, 3, kappa), row_weights(12), LAYOUTS[layout]
    solution = solve(lay_out(A), lay_out(b))
    assert type(solution.x) is np.ndarray
    assert solution.x.dtype == np.float64
    assert_solves(solution, A, b)
    assert_solves(solve(lay_out(A), lay_out(b), weights=lay_out(weights)), A, b, weights=weights)


def test_a_memory_map(tmp_path):
    np.save(tmp_path / "A.npy", A)
    solution = solve(np.load(tmp_path / "A.npy", mmap_mode="r"), b)
    assert type(solution.x) is np.ndarray
    assert_solves(solution, A, b)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("matrix", "method"),
    [
        *((A, method) for method in METHODS),
        (with_spectrum(12, 3, 1e9), "auto"),
        (low_rank(12, 3, 2), "auto"),
        (gaussian((12, 20)), "auto"),
        (gaussian((2, 12, 3)), "auto"),
    ],
)
def test_inputs_are_never_written_to(device, matrix, method, order):
    # Compared with copies, since LAPACK ignores the read-only flag.
    originals = matrix, np.where(np.arange(12) == 3, np.nan, b), row_weights(12), b
    placed = [device.put(array.copy(order)) for array in originals]
    solve(placed[0], placed[1], weights=placed[2], missing="drop", method=method)
    solve(placed[0], placed[3], method=method)
    lstsq(placed[0], placed[3])
    pinv(placed[0])
    for original, array in zip(originals, placed, strict=True):
        assert_array_equal(device.get(array), original)


def test_results_stay_where_the_input_was(device):
    placed = device.put(A)
    assert type(solve(placed, device.put(b)).x) is type(placed)
    assert type(pinv(placed)) is type(placed)


def test_the_method_of_one_problem_is_a_string():
    assert isinstance(solve(A, b).method, str)


@pytest.mark.parametrize("rcond", [1e-12, 1e-5, 1e-2, 0.5])
@pytest.mark.parametrize("shape", [(30, 4), (4, 4), (3, 30, 4)])
def test_an_explicit_rcond_cuts_the_unscaled_spectrum(device, shape, rcond):
    A, b = gaussian(shape) * [1, 1e-1, 1e-4, 1e-8], gaussian(shape[-2], seed=1)
    solution = run(device, solve, A, b, rcond=rcond)
    assert_array_equal(solution.rank, np.linalg.matrix_rank(A, rtol=rcond))
    assert_allclose(solution.x, np.linalg.pinv(A, rcond=rcond) @ b, rtol=1e-6)


def test_boolean_weights_select_rows(device):
    assert_allclose(run(device, solve, A, b, weights=b > 0).x, exact(A[b > 0], b[b > 0]).x)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "weights_shape"),
    [
        ((6,), (6,), None),
        ((), (6,), None),
        ((6, 3), (), None),
        ((6, 3), (7,), None),
        ((6, 3), (3,), None),
        ((6, 3), (2, 6), None),
        ((2, 6, 3), (4, 6), None),
        ((2, 6, 3), (6, 4), None),
        ((2, 6, 3), (4, 6, 1), None),
        ((6, 3), (6,), (7,)),
        ((6, 3), (6, 2), (6, 4)),
        ((2, 6, 3), (2, 6), (4, 6)),
    ],
)
def test_mismatched_shapes(device, a_shape, b_shape, weights_shape):
    weights = None if weights_shape is None else np.ones(weights_shape)
    with pytest.raises(ShapeError):
        run(device, solve, np.ones(a_shape), np.ones(b_shape), weights=weights)


def test_a_shape_error_gives_both_sizes():
    with pytest.raises(ShapeError, match=r"(?s)(?=.*\b12\b)(?=.*\b11\b)"):
        solve(A, b[:11])


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array.astype(str),
        lambda array: array.astype(bytes),
        lambda array: array.astype(int).astype("datetime64[s]"),
        lambda array: np.full(array.shape, {}),
        lambda array: None,
    ],
    ids=["text", "bytes", "dates", "objects", "None"],
)
def test_values_that_are_not_numbers(convert):
    for attempt in (
        lambda: solve(convert(A), b),
        lambda: solve(A, convert(b)),
        lambda: factor(convert(A)),
        lambda: pinv(convert(A)),
    ):
        with pytest.raises(InputTypeError):
            attempt()


@pytest.mark.parametrize("sparse", [scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_sparse_matrices(sparse):
    with pytest.raises(InputTypeError, match="sparse"):
        solve(sparse(A), b)


@pytest.mark.parametrize("value", [-1.0, -1e-300, np.inf, np.nan])
def test_unusable_weights(device, value):
    weights = np.ones(12)
    weights[5] = value
    with pytest.raises(InputError, match="weights"):
        run(device, solve, A, b, weights=weights)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("method", "cholesky"),
        ("method", None),
        ("missing", "omit"),
        ("ridge", -1.0),
        ("ridge", np.nan),
        ("ridge", np.inf),
        ("ridge", "1"),
        ("rcond", np.nan),
        ("weights", np.ones(12, complex)),
        ("weights", ["1"] * 12),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises((InputError, InputTypeError), match=name):
        solve(A, b, **{name: value})
