"""The gate for columns: what a column holds decides, however it is stored."""

import datetime
import pickle
from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import gpulsq
from gpulsq import Accumulator, InputError, InputTypeError, fit, solve, solve_groups
from gpulsq.streaming.chunks import Chunk, fit_chunks
from tests import storage
from tests.storage import frame_with

RANDOM = np.random.default_rng(0)
N = 40
Y, Z = RANDOM.normal(size=(2, N))
WHOLE = RANDOM.integers(90, 127, N)
CODES = np.arange(N)[::-1] % 3
DAYS = [datetime.date(2020, 1, 1 + code) for code in CODES]


def each(table):
    return pytest.mark.parametrize("stored", table.items(), ids=list(table))


def least_squares(columns, y=Y, rows=slice(None)):
    return np.linalg.lstsq(np.column_stack([np.ones(N), *columns])[rows], y[rows])[0]


def with_null(values):
    return [None, *np.asarray(values, object)[1:].tolist()]


def assert_fits(formula, stored, values, columns):
    """With a null and without, and predicting from a pickle."""
    for own, rows in ((np.asarray(values, object).tolist(), 0), (with_null(values), 1)):
        frame = frame_with(stored, "a", own, y=Y)
        found = fit(formula, frame, missing="drop")
        assert_allclose(found.coef, least_squares(columns, rows=slice(rows, None)), rtol=1e-7)
        assert_allclose(pickle.loads(pickle.dumps(found)).predict(frame), found.fitted)
    return found


@pytest.mark.parametrize(
    ("stored", "values"),
    [(pair, WHOLE / 8) for pair in storage.REAL.items()]
    + [(pair, WHOLE) for pair in storage.WHOLE.items()],
    ids=[*storage.REAL, *storage.WHOLE],
)
def test_numbers_are_computed_with_in_double(stored, values):
    a = 1.0 * values
    assert_fits("y ~ a:I(a**2) + np.log(a)", stored, values, [np.log(a), a**3])
    frame = frame_with(stored, "a", with_null(values), y=Y)
    expected = least_squares([a], rows=slice(1, None))
    assert_allclose(fit(frame, "y", missing="drop").coef, expected)
    design = frame_with(stored, "a", with_null(values), one=np.ones(N))
    assert_allclose(solve(design, Y, missing="drop").x[::-1], expected)
    assert_allclose(Accumulator(missing="drop").update(design, Y).solve().x[::-1], expected)
    assert_allclose(fit(Z[1:], frame["a"][1:]).coef, least_squares([Z], a, slice(1, None)), 1e-6)


@pytest.mark.parametrize(("dtype", "unit"), [("int8", 1), ("int32", 10**4), ("int64", 10**10)])
def test_products_of_whole_numbers_do_not_overflow(dtype, unit):
    hour, month = unit * RANDOM.integers(1, (24, 13), (N, 2)).T
    frame = pd.DataFrame({"hour": hour, "month": month}, dtype=dtype)
    frame["y"] = 1 + (hour / unit) * (month / unit) / 2
    for formula in ("y ~ hour*month", "y ~ hour + month + I(hour * month)"):
        found = fit(formula, frame).coef * [1, unit, unit, float(unit) ** 2]
        assert_allclose(found, [1, 0, 0, 0.5], atol=1e-10)


@each(storage.WHOLE)
def test_whole_numbers_keep_their_names_and_bits(stored):
    found = assert_fits("y ~ C(a)", stored, CODES, [CODES == 1, CODES == 2])
    assert found.terms == ["intercept", "C(a)[T.1]", "C(a)[T.2]"]
    assert_fits("y ~ I(a & 2)", stored, WHOLE, [WHOLE & 2])


@pytest.mark.parametrize(
    "name", ["pandas Int64", "pandas decimals", "arrow uint64", "polars Int64"]
)
def test_long_keys_stay_apart(name):
    assert_fits("y ~ C(a)", (name, storage.WHOLE[name]), 2**62 + CODES, [CODES == 1, CODES == 2])


@each(storage.FLAG)
def test_booleans(stored):
    flag = CODES == 1
    for term, column in (("a", flag), ("I(~a)", ~flag), ("np.where(a, 2.0, 0.0)", 2 * flag)):
        assert_fits(f"y ~ {term}", stored, flag, [column])
    found = assert_fits("y ~ C(a)", stored, flag, [flag])
    assert_allclose(found.predict(pd.DataFrame({"a": [0, 1]})), np.cumsum(found.coef))


@each(storage.TEXT)
@pytest.mark.parametrize("levels", [["02134", "10001", "94305"], ["a", "b", "c"]])
def test_text_is_categories(stored, levels):
    text = np.array(levels)[CODES]
    found = assert_fits("y ~ a", stored, text, [CODES == 1, CODES == 2])
    assert found.terms[1:] == [f"a[T.{level}]" for level in levels[1:]]
    assert_fits(f"y ~ I(a == '{levels[1]}')", stored, text, [CODES == 1])
    assert_fits(f"y ~ a.str.startswith('{levels[1]}')", stored, text, [CODES == 1])
    frame = frame_with(stored, "a", text.tolist(), y=Y)
    assert_allclose(fit(Z, Y, cluster=frame["a"]).stderr, fit(Z, Y, cluster=CODES).stderr)
    for call in (lambda: fit(frame, "y"), lambda: solve(frame, Y)):
        with pytest.raises(InputTypeError, match=r"column 'a' of . holds"):
            call()


@each(storage.DATE)
def test_dates(stored):
    frame = frame_with(stored, "a", DAYS, y=Y)
    for formula in ("y ~ a", "y ~ I(a - a.min())", "a ~ y"):
        with pytest.raises(InputTypeError, match="holds dates"):
            fit(formula, frame)
    for call in (lambda: fit(frame, "y"), lambda: solve(frame, Y), lambda: gpulsq.pinv(frame)):
        with pytest.raises(InputTypeError, match="column 'a' of"):
            call()
    assert_fits("y ~ I(a.dt.day)", stored, DAYS, [CODES + 1])
    found = assert_fits("y ~ C(a)", stored, DAYS, [CODES == 1, CODES == 2])
    assert_allclose(found.predict(pl.DataFrame({"a": DAYS}))[1:], found.fitted[1:])


def test_a_time_zone_is_kept_and_held():
    frame = pd.DataFrame({"t": pd.date_range("2020", periods=N, freq="h", tz="Asia/Tokyo"), "y": Y})
    for same in (frame, pl.from_pandas(frame), pa.table(frame)):
        found = fit("y ~ I(t.dt.hour)", same)
        assert_allclose(found.coef, least_squares([np.arange(N) % 24]))
        assert_allclose(found.predict(frame.assign(t=frame.t.dt.tz_convert("UTC"))), found.fitted)
    with pytest.raises(InputTypeError, match="in the fit it was"):
        found.predict(frame.assign(t=frame.t.dt.tz_localize(None)))


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([*Z[1:], "n/a"]),
        pd.Series(["1.5"] * (N - 1) + [Decimal(2)]),
        pd.Series(Z + 1j),
        pd.Series([[1.0]] * N),
        pl.Series([[1.0]] * N),
        pl.Series([{"b": 1.0}] * N),
    ],
    ids=["a word among numbers", "a number among words", "complex", "lists", "List", "Struct"],
)
def test_an_unusable_column_is_named(column):
    frame = (pd if isinstance(column, pd.Series) else pl).DataFrame({"a": column, "y": Y})
    for arguments in (("y ~ a", frame), (frame, "y")):
        with pytest.raises(InputTypeError, match="column 'a'"):
            fit(*arguments)
    assert fit("y ~ 1", frame).nobs == N


@pytest.mark.parametrize("make", [pd.DataFrame, pa.Table.from_pandas])
def test_a_category_of_numbers_stays_one(make):
    frame = make(pd.DataFrame({"g": pd.Categorical([4, 6, 8] * 2), "y": [30.0, 20, 15] * 2}))
    found = fit("y ~ g", frame)
    for levels in ([4, 6, 8], [4.0, 6.0, 8.0], pd.Categorical([4, 6, 8], [9, 8, 6, 4])):
        assert_allclose(found.predict(pd.DataFrame({"g": levels})), [30, 20, 15])
    assert_allclose(found.predict(pl.DataFrame({"g": [8, None]})), [15, np.nan])
    assert np.isnan(found.predict(pl.DataFrame({"g": [None]}))).all()
    with pytest.raises(InputError, match=r"did not see.*: 5"):
        found.predict(pd.DataFrame({"g": [4, 5]}))
    with pytest.raises(InputTypeError, match="'g' holds text, but in the fit"):
        found.predict(pd.DataFrame({"g": ["4"]}))


def test_predict_holds_each_column_to_its_kind():
    size = pd.Categorical.from_codes(CODES, ["small", "medium", "large"], ordered=True)
    frame = pd.DataFrame({"x": WHOLE, "zip": np.array(["1", "2"])[WHOLE % 2], "size": size, "y": Y})
    found = fit("y ~ x + I(zip == '1') + I(size > 'small')", frame)
    assert_allclose(found.predict(frame.astype({"x": "category", "size": str})), found.fitted)
    for changed in ({"x": frame.x.astype(str)}, {"x": DAYS}, {"zip": frame.zip.astype(int)}):
        with pytest.raises(InputTypeError, match="but in the fit it held"):
            found.predict(frame.assign(**changed))
    with pytest.raises(InputError, match="needs the column 'zip'"):
        found.predict(frame.drop(columns="zip"))


A = pd.DataFrame({"one": 1.0, "z": Z})
CALLS = {
    "solve": lambda b, **more: solve(A, b, **more).x,
    "lstsq": lambda b: gpulsq.lstsq(A, b)[0],
    "groups": lambda b, groups=CODES, **more: gpulsq.solve_groups(A, b, groups, **more).x,
    "windows": lambda b, **more: gpulsq.solve_rolling(A, b, 5, **more).x,
    "factor": lambda b, weights=None: gpulsq.factor(A, weights=weights).solve(b).x,
    "chunks": lambda b: fit_chunks(lambda: [Chunk(A, b)], names=None, targets=None).coef,
    "dask": lambda b: solve(dd.from_pandas(A, 1), b).x,
}


@pytest.mark.parametrize(
    ("call", "name"),
    [(call, "b") for call in CALLS if call != "factor"]
    + [(call, "weights") for call in ("solve", "groups", "windows", "factor")]
    + [("groups", "groups")],
)
def test_indexes_must_agree_in_every_solver(call, name):
    column = pd.Series(Y if name == "b" else CODES + 1)
    expected = CALLS[call](**{"b": Y, name: column.to_numpy()})
    assert_allclose(CALLS[call](**{"b": Y, name: column}), expected)
    with pytest.raises(InputError, match=f"indexes of A and {name} differ"):
        CALLS[call](**{"b": Y, name: column[::-1]})


def test_the_frames_of_chunks_are_matched_by_name():
    frame = pd.DataFrame({"z": Z, "w": WHOLE})
    chunks = [Chunk(frame[:20], Y[:20]), Chunk(frame[20:][["w", "z"]], Y[20:])]
    found = fit_chunks(lambda: chunks, names=None, targets=None)
    assert_allclose(found.coef, least_squares([Z, WHOLE]))


def test_an_array_of_python_numbers():
    design = np.array([[True, Decimal(value)] for value in Z])
    y, rows = np.array(with_null(Y)), slice(1, None)
    expected = least_squares([Z], rows=rows)
    assert_allclose(solve(design, y, missing="drop").x, expected)
    assert_allclose(fit(design[:, 1], y, missing="drop").coef, expected)
    assert_allclose(gpulsq.lstsq(design[rows], y[rows])[0], expected)
    assert_allclose(Accumulator(missing="drop").update(design, y).solve().x, expected)


def test_weights_for_each_target_are_matched_by_name():
    targets, weights = pd.DataFrame({"a": Y, "b": Y}), pd.DataFrame({"b": WHOLE, "a": 1})
    assert_allclose(fit(Z, targets, weights=weights).coef[:, 0], least_squares([Z]))


def test_frames_that_only_a_solver_takes():
    twice = pd.concat([pd.Series(np.ones(N, bool), name="a"), pd.Series(Z, name="a")], axis=1)
    assert_allclose(solve(twice, Y).x, least_squares([Z]))
    assert_allclose(gpulsq.lstsq(dd.from_pandas(A, 2), Y)[0], least_squares([Z]))
    assert_allclose(solve(A * 1j, pd.Series(Y)).x, least_squares([Z]) / 1j)


def test_a_group_label_may_be_missing_where_the_row_does_not_count():
    weights = 1.0 * (np.arange(N) > 0)
    found = gpulsq.solve_groups(A, Y, pl.Series(with_null(CODES)), weights=weights)
    assert_array_equal(found.keys, [0, 1, 2])
    assert_allclose(found.x, gpulsq.solve_groups(A[1:], Y[1:], CODES[1:]).x)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("library", ["xarray", "pint", "both"])
def test_arrays_within_xarray_and_pint(library, lazy):
    def wrap(array):
        array = da.from_array(array, 16) if lazy else array
        array = array if library == "xarray" else pint.Quantity(array, "m")
        return array if library == "pint" else xr.DataArray(array)

    design, expected = wrap(A.to_numpy()), least_squares([Z])
    assert_allclose(solve(design, wrap(Y), weights=wrap(np.ones(N))).x, expected)
    assert_allclose(fit(design, wrap(Y), intercept=False).coef, expected)
    assert_allclose(gpulsq.lstsq(design, wrap(Y))[0], expected)


def test_a_polars_column_of_rows_is_a_matrix():
    A = np.array([[1.0, 2], [3, 5], [4, 1]])
    for column in (pl.Series(A), pl.DataFrame(A).to_struct()):
        assert_allclose(solve(column, A @ [2, -1]).x, [2, -1])


def test_the_keys_of_solve_groups_keep_their_zone():
    days = pd.Series(pd.to_datetime(["2024-01-01", "2024-01-02", None] * 2).tz_localize("Japan"))
    found = solve_groups(np.ones((6, 1)), np.arange(6.0), days, weights=days.notna())
    assert found.keys.tolist() == days[:2].tolist()
    assert_allclose(found.x[:, 0], [1.5, 2.5])


def test_a_factor_refuses_a_target_of_categories():
    with pytest.raises(InputTypeError, match="not numbers"):
        gpulsq.factor(Z[:, None]).solve(pd.Series(CODES, dtype="category"))
