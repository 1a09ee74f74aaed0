"""What a formula means: the rows that count, new rows, the caller's variables, and the limits."""

import math
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import zscore  # noqa: F401

from gpulsq import InputError, InputTypeError, NonFiniteError, fit, ridge_cv
from gpulsq.inputs import coding, terms
from tests import storage

N = 60


def table(seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "x": random.permutation(np.arange(1, 600))[:N] / 8,
            "n": random.integers(1, 100, N),
            "g": random.permutation(np.array(["b", "c", "d"])[np.arange(N) % 3]),
            "flag": random.permutation(np.arange(N) % 2 == 0),
            "y": random.normal(size=N),
            "w": random.uniform(1, 2, N),
            "firm": random.integers(9, size=N),
        }
    )


FRAME = table()
BY_ROW = [
    *("x * g", "C(g, Sum) + np.log(n)", "0 + g:x + flag", "center(x) * flag", "scale(n) + g"),
    *("poly(x, 3)", "bs(x, df=4) + I(n**2)", "cr(x, df=3, constraints='center')", "x.clip(9, 60)"),
    *("np.where(x > 30, 'high', 'low')", "C(n % 3):x", "pd.cut(x, [0, 30, 99])", "Q('x') + n"),
]
BY_COLUMN = [
    *("I(x - x.mean())", "I(x / np.max(x))", "I(x > x.median())", "x.rank()", "zscore(x)"),
    *("pd.qcut(x, 3)", "x.clip(upper=x.quantile(0.98))", "I(x.groupby(g).transform('mean'))"),
    *("center(x / x.sum())", "I(n - n.min())", "I(g.astype('category').cat.codes)"),
]
BY_POSITION = ["x.cumsum()", "I(x.shift().fillna(0))", "I(x - x.iloc[0])"]
seeds = st.integers(0, 10_000)


def assert_same(found, expected):
    assert found.terms == expected.terms
    assert_allclose([found.coef, found.stderr], [expected.coef, expected.stderr], 1e-8, 1e-12)


@given(st.data(), seeds, st.sampled_from(BY_ROW), st.sampled_from(list(storage.FRAMES)))
def test_storage_library_and_the_order_of_columns_change_nothing(data, seed, right, library):
    frame, stored = table(seed), {}
    tables = {"x": storage.REAL, "n": storage.WHOLE, "g": storage.TEXT, "flag": storage.FLAG}
    for name in data.draw(st.permutations(frame.columns.tolist())):
        stored[name] = frame[name].to_numpy()
        if name in tables:
            way = data.draw(
                st.sampled_from([way for way in tables[name] if way.startswith(library)])
            )
            stored[name] = tables[name][way](frame[name].tolist())
    other = storage.FRAMES[library](stored)
    expected, found = (fit(f"y ~ {right}", own, weights="w", cluster="g") for own in (frame, other))
    assert_same(found, expected)
    assert_allclose([found.predict(frame), expected.predict(other)], [expected.fitted] * 2)
    plain = fit(["x", "n", "flag"], "y", data=other)
    assert_same(plain, fit(frame[["x", "n", "flag"]].astype(float), frame["y"]))


@given(seeds, st.sampled_from(BY_ROW + BY_COLUMN))
def test_the_order_of_rows_changes_nothing(seed, right):
    frame = table(seed)
    shuffled = frame.sample(frac=1, random_state=seed)
    found, expected = (fit(f"y ~ {right}", own, cluster="firm") for own in (shuffled, frame))
    assert_same(found, expected)
    assert_allclose(found.resid, expected.resid[shuffled.index], atol=1e-10)


@pytest.mark.parametrize("why", [{"y": np.nan}, {"w": 0.0}, {"w": np.nan}, {"z": np.nan}], ids=str)
@given(seeds, st.sampled_from(BY_ROW + BY_COLUMN))
def test_rows_that_do_not_count_change_nothing(why, seed, right):
    frame = table(seed).assign(z=table(seed + 1)["y"])
    extra = frame[:5].assign(x=[-1e6, 1e6, np.nan, 0, 5], g=["a", "z", "a", None, "b"], firm=np.nan)
    both = pd.concat([frame, extra.assign(**why)]).sample(frac=1, random_state=seed)
    options = {"weights": "w", "cluster": "firm", "missing": "drop"}
    assert_same(*(fit(f"y ~ z + {right}", own, **options) for own in (both, frame)))


@pytest.mark.parametrize("right", BY_ROW + BY_COLUMN + BY_POSITION)
def test_predict_gives_the_fitted_values_or_refuses(right):
    found = fit(f"y ~ {right}", FRAME)
    again, random = pickle.loads(pickle.dumps(found)), np.random.default_rng(0)
    assert_allclose(again.predict(FRAME), found.fitted)
    for rows in (random.integers(N, size=size) for size in (1, 2, N)):
        if right in BY_ROW:
            assert_allclose(again.predict(FRAME.iloc[rows]), found.fitted[rows])
        else:
            with pytest.raises(InputError, match=r"depends on the other rows.*center"):
                again.predict(FRAME.iloc[rows])


@given(seeds, st.sampled_from(BY_ROW), st.lists(st.integers(1, N - 1), max_size=5))
def test_predict_on_any_training_rows_gives_their_fitted_values(seed, right, rows):
    frame = table(seed)
    frame.loc[0, "y"] = np.nan
    found = fit(f"y ~ {right}", frame, missing="drop")
    assert_allclose(
        found.predict(frame.iloc[rows]), frame["y"][rows] - found.resid[rows], 1e-7, 1e-12
    )


def test_predict_never_takes_a_column_for_the_term_that_is_made_of_it():
    found, x = fit("y ~ np.log(x)", FRAME), FRAME["x"].to_numpy()
    assert_allclose(
        [found.predict(FRAME["x"]), found.predict(np.log(x)[:, None])], [found.fitted] * 2
    )
    with pytest.raises(InputTypeError, match="Pass a frame"):
        found.predict(x)
    assert_allclose(fit("y ~ x", FRAME).predict(x), fit(x, FRAME["y"]).fitted)


@pytest.mark.parametrize("term", ["I(n.fillna(0) > x)", "np.digitize(x, [20, 40])", "hashed(x, 3)"])
def test_a_null_never_passes_for_data(term):
    frame = FRAME.assign(x=FRAME["x"].mask(FRAME.index == 7), n=FRAME["n"].mask(FRAME.index == 8))
    assert fit(f"y ~ {term}", frame, missing="drop").nobs == N - 1


def test_a_statistic_that_fills_nulls_is_not_taken_afresh():
    frame = FRAME.assign(x=FRAME["x"].mask(FRAME.index == 7))
    with pytest.raises(InputError, match="depends on the other rows"):
        fit("y ~ x.fillna(x.mean())", frame).predict(frame[5:9])


@pytest.mark.parametrize("way", ["missing", "weights"])
@pytest.mark.parametrize("term", ["g", "C(g)"])
def test_a_level_that_is_only_in_absent_rows_is_no_level(way, term):
    frame = pd.DataFrame({"g": list("aabbcc"), "y": [np.nan, np.nan, 19, 21, 29, 31]})
    options = {way: "drop" if way == "missing" else [0, 0, 1, 1, 1, 1]}
    found = fit(f"y ~ {term}", frame, **options)
    assert_allclose([found.coef, found.stderr], [[20, 10], [1, 2**0.5]])
    assert_allclose(found.fitted, [np.nan, np.nan, 20, 20, 30, 30])
    assert_allclose(ridge_cv(f"y ~ {term}", frame, [0], weights=[0, 0, 1, 1, 1, 1]).coef, [10])
    with pytest.raises(NonFiniteError, match=r"^y\[0\]"):
        fit(f"y ~ {term}", frame)


def test_a_row_without_a_target_is_still_predicted_and_still_a_neighbour():
    frame = FRAME.assign(y=FRAME["y"].mask(FRAME.index == 7))
    found = fit("y ~ center(x) + g", frame, missing="drop")
    assert_allclose(found.fitted[7], fit("y ~ x + g", frame.dropna()).predict(frame[7:8])[0])
    expected = fit("y ~ before", frame.assign(before=frame["x"].shift()), missing="drop")
    assert_allclose(fit("y ~ lag(x)", frame, missing="drop").coef, expected.coef)


def test_a_design_is_the_same_in_blocks(monkeypatch):
    frame = FRAME.assign(x=FRAME["x"].mask(FRAME.index % 9 == 0))
    monkeypatch.setattr(coding, "BLOCK_NUMBERS", 100)
    monkeypatch.setattr(coding, "SMALL_DESIGN", 0)
    for own in (FRAME, frame):
        found = fit("y ~ x * g", own, missing="drop")
        assert_allclose(
            found.fitted[own["x"].notna()], smf.ols("y ~ x * g", own).fit().fittedvalues
        )


def squared(values):
    return values**2


def test_the_callers_variables():
    cut, scale, kept, x = 30, 2.0, ["b"], None  # noqa: F841
    C = I = np.eye(2)  # noqa: E741, F841
    found = fit("y ~ I(x > cut) + squared(x * scale * math.pi) + C(g.isin(kept))", FRAME)
    columns = np.c_[FRAME["x"] > 30, (FRAME["x"] * 2 * math.pi) ** 2, FRAME["g"] == "b"]
    assert_allclose(found.coef, fit(columns, FRAME["y"]).coef)
    kept.append("c")
    assert_allclose(pickle.loads(pickle.dumps(found)).predict(FRAME[:9]), found.fitted[:9])
    assert_allclose(found.predict(FRAME.assign(cut=0)), found.fitted)
    assert ridge_cv("y ~ I(x > cut)", FRAME, [1.0]).terms == ["I(x > cut)"]


def test_values_for_each_row_must_be_columns():
    other = FRAME["x"][::-1]  # noqa: F841
    with pytest.raises(InputError, match="no column 'other'"):
        fit("y ~ other", FRAME)
    with pytest.raises(InputError, match="'other', which has a value for each row"):
        fit("y ~ I(x - other)", FRAME)


def test_awkward_names():
    frame = FRAME.rename(columns={"x": "unit price", "n": "C", "w": "scale"})
    found = fit("y ~ np.log(`unit price`) + C + C(g) + scale + scale(C) + Q('unit price')", frame)
    assert_allclose(found.fitted, fit("y ~ np.log(x) + n + g + w + x", FRAME).fitted)
    assert_allclose(found.predict(frame[:2]), found.fitted[:2])


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("C(id)", r"C\(id\) has 100,000 levels.*convert it"),
        ("name", "name has 100,000 levels"),
        ("C(id % 100):C(id // 1000)", "has 100 levels and"),
        ("C(id % 3000) + C(id % 3001)", "may add 5,000 columns"),
        ("poly(y, 10**6)", "would make 1,000,000 columns"),
        ("bs(y, df=10**6)", "would make 1,000,000 columns"),
        ("hashed(name, levels=10**6)", "would make 1,000,000 columns"),
        ("C(id, levels=range(10**9))", "would make"),
        ("poly(y, 20):poly(id, 20):bs(y, df=20)", "expands to 8,000 columns"),
        ("(" + "+".join(f"x{j}" for j in range(40)) + ")**9", "too many terms"),
        ("*".join(f"x{j}" for j in range(40)), "too many terms"),
        (":".join(f"C(id // {2**j} % 2)" for j in range(11)), "crosses over 8 categories"),
        ("(id + y)**999999999", "too many terms"),
    ],
    ids=lambda text: text[:25],
)
def test_a_formula_past_the_limits_is_refused_before_it_is_built(right, message):
    rows = np.arange(100_000)
    frame = pd.DataFrame({"id": rows, "name": np.strings.add("n", rows.astype(str)), "y": rows / 7})
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            fit(f"y ~ {right}", frame)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def test_the_limits_are_on_what_a_formula_adds(monkeypatch):
    monkeypatch.setattr(terms, "MOST_NUMBERS", 3 * N)
    assert len(fit("y ~ x * g + n + flag + w + firm", FRAME).terms) == 10
    with pytest.raises(InputError, match="On 60 rows a formula may add 3 columns"):
        fit("y ~ x * g * flag", FRAME)


@pytest.mark.parametrize("form", ["{:.2f}", "${:,.2f}", "{:.1f}%", "{:.0f}"])
def test_numbers_read_as_text_are_refused(form):
    frame = FRAME.assign(price=["n/a", *map(form.format, 80 * FRAME["x"][1:])])
    with pytest.raises(InputTypeError, match=r"'price' holds numbers as text.*C\(price\)"):
        fit("y ~ price", frame)
    assert fit("y ~ C(price)", frame).rank == N
    assert_array_equal(fit("y ~ code", FRAME.assign(code=(FRAME.index % 20).astype(str))).rank, 20)


def test_a_dropped_null_does_not_spoil_a_statistic_in_the_callers_function():
    def upper_half(x):
        return x > np.percentile(x, 50)

    x = np.append(np.arange(20.0), np.nan)
    frame = pd.DataFrame({"x": x, "y": 3 + 2.0 * (x >= 10)})
    assert_allclose(fit("y ~ upper_half(x)", frame, missing="drop").coef, [3, 2])
