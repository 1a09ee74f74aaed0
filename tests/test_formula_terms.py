"""Terms that are code: nulls, long integers and float32 keep their meaning inside them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from numpy.testing import assert_allclose

from gpulsq import InputError, InputTypeError, NonFiniteError, fit

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(RANDOM.normal(size=(24, 3)), columns=["x", "z", "y"])
FRAME["k"] = RANDOM.integers(100, 999, 24)
FRAME["day"] = pd.to_datetime(["2024-01-05", "2024-02-09", "2024-03-01"] * 8)
FRAME["flag"] = pd.array(FRAME.k % 2 == 0, "boolean")
GAPPY = FRAME.assign(**FRAME[["x", "day", "flag"]][3:])


def size(values):
    return np.where(values > 0, "large", "small")


def line_through(column):
    return np.polyfit(np.asarray(column, float), FRAME.y, 1)[::-1]


@pytest.mark.parametrize(
    "term",
    [
        *("I(x.gt(0) * z)", "I(np.digitize(x, [0]) * z)", "I(x.apply(lambda v: max(0, v)))"),
        *("size(x)", "I(day.astype('int64') / 1e15)", "C(day.dt.month)"),
        *("I(x.round().astype(int))", "np.where(flag & (z > 0), z, 0)", "np.select([flag], [z])"),
    ],
)
def test_a_null_never_passes_for_data(term):
    found, clean = fit(f"y ~ {term}", GAPPY, missing="drop"), fit(f"y ~ {term}", FRAME[3:])
    assert found.terms == clean.terms
    assert_allclose(found.coef, clean.coef)
    assert np.isnan(clean.predict(GAPPY[:4])).tolist() == [True, True, True, False]
    with pytest.raises(NonFiniteError):
        fit(f"y ~ {term}", GAPPY)


@pytest.mark.parametrize(
    "term",
    ["x.combine_first(z)", "np.fmax(x, z)", "x.add(z, fill_value=0)", "x.replace(np.nan, 0)"],
)
def test_a_term_may_fill_its_nulls(term):
    assert_allclose(fit(f"y ~ {term}", GAPPY).coef, line_through(eval(term, {"np": np, **GAPPY})))


@pytest.mark.parametrize(
    ("term", "meaning"),
    [
        ("I(key % 10)", FRAME.k % 10),
        ("I(key - 10**18)", FRAME.k),
        ("I(key > 10**18 + 500)", FRAME.k > 500),
        ("I((key - 10**18) ** 8 / 1e22)", FRAME.k**8.0 / 1e22),
        ("I(k.map(str).str[-1].astype(int))", FRAME.k % 10),
        ("I(day.dt.day_of_year ** 6 / 1e10)", np.tile([5.0, 40, 61], 8) ** 6 / 1e10),
        ("I(dose > 0.2)", FRAME.k % 3 == 2),
        ("I(dose == 0.1)", FRAME.k % 3 == 0),
    ],
)
def test_long_keys_and_float32_keep_their_values(term, meaning):
    frame = FRAME.assign(key=FRAME.k + 10**18, dose=np.float32([0.1, 0.2, 0.3])[FRAME.k % 3])
    found = fit(f"y ~ {term}", frame)
    assert_allclose(found.coef, line_through(meaning))
    assert_allclose(found.predict(frame[5:7]), found.fitted[5:7])


@pytest.mark.parametrize("term", ["x.fillna(x.mean())", "I(x @ x * x)", "np.array(each)"])
def test_predict_refuses_a_dependence_that_the_fit_does_not_show(term):
    each = FRAME.z.tolist()  # noqa: F841
    with pytest.raises(InputError, match="other rows"):
        fit(f"y ~ {term}", FRAME).predict(GAPPY[::-1])


def test_a_comprehension_sees_its_functions_variables():
    RANDOM = 0.5  # noqa: F841
    (found,) = [fit("y ~ I(x > RANDOM)", frame) for frame in [FRAME]]
    assert_allclose(found.coef, line_through(FRAME.x > 0.5))


def test_slips_that_would_fit_something_else_are_refused():
    with pytest.raises(InputError, match=r"Write \*\*"):
        fit("y ~ I(k ^ 2)", FRAME)
    numbered = FRAME[["x", "z", "y"]].set_axis([0, 1, "y"], axis=1)
    with pytest.raises(InputError, match="column named 1"):
        fit("y ~ .", numbered)
    assert_allclose(fit("y ~ Q('1')", numbered).coef, line_through(FRAME.z))


def test_a_date_out_of_the_fits_range_is_named():
    found = fit("y ~ I(day.dt.day)", FRAME.astype({"day": "M8[ns]"}))
    with pytest.raises(InputTypeError, match="'day'"):
        found.predict(pd.DataFrame({"day": np.array(["3000-01-02"], "M8[s]")}))


@pytest.mark.parametrize(
    "encode",
    [
        lambda texts: texts.cast(pa.string_view()),
        lambda texts: texts.dictionary_encode(null_encoding="encode"),
        pc.run_end_encode,
    ],
)
def test_arrows_encodings_are_read(encode):
    texts = pa.array([None, *"abc" * 7, "a", "a"])
    batch = pa.record_batch({"g": encode(texts), "y": FRAME.y})
    means = FRAME.y.groupby(texts.to_pandas()).mean().to_numpy()
    for frame in (batch, batch.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_allclose(fit("y ~ 0 + g", frame, missing="drop").coef, means)
        grouped = fit("y ~ 1", frame, groups="g", weights=np.arange(24) > 0)
        assert_allclose(grouped.coef[:, 0], means)
