"""Calling `fit` and reading its result: frames, formulas, errors, tables and plots."""

import pickle
import subprocess
import sys
import tracemalloc

import matplotlib
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

from gpulsq import InputError, InputTypeError, NonFiniteError, ShapeError
from gpulsq.regression import model, rows
from gpulsq.regression.fit import fit
from gpulsq.solvers import fingerprint

RANDOM = np.random.default_rng(0)
N = 90
COLUMNS = {
    "a": RANDOM.normal(size=N),
    "b": RANDOM.integers(1, 50, size=N),
    "y": RANDOM.normal(size=N),
    "z": RANDOM.normal(size=N),
    "w": RANDOM.uniform(1, 2, size=N),
    "g": RANDOM.choice(["north", "south", "west"], N).tolist(),
    "firm": RANDOM.integers(12, size=N),
}
X, Y = np.c_[COLUMNS["a"], COLUMNS["b"]], np.c_[COLUMNS["y"], COLUMNS["z"]]


@pytest.fixture(params=["pandas", "polars"])
def make(request):
    def frame(*names, **changed):
        return pytest.importorskip(request.param).DataFrame(
            {n: COLUMNS[n] for n in names or COLUMNS} | changed
        )

    return frame


def with_gap(name, row):
    values = np.array(COLUMNS[name]).tolist()
    values[row] = None
    return values


def test_every_way_of_calling_agrees(make):
    expected = fit(X, Y[:, 0], weights=COLUMNS["w"], cluster=COLUMNS["firm"])
    frame, named = make(), {"weights": "w", "cluster": "firm"}
    for found in (
        fit(make("a", "y", "firm", "b", "w"), "y", **named),
        fit(frame[["a", "b"]], frame["y"], weights=frame["w"], cluster=frame[["firm"]]),
        fit(["a", "b"], "y", data=frame, **named),
        fit("y ~ a + b", frame, **named),
        fit("y ~ a + b", data=frame, **named),
    ):
        assert (found.terms, found.targets) == (["intercept", "a", "b"], ["y"])
        assert_allclose(found.stderr, expected.stderr)
    for found in (fit(make("a", "b", "y", "z"), ["y", "z"]), fit("y + z ~ a + b", frame)):
        assert found.targets == ["y", "z"]
        assert_allclose(found.tvalues, fit(X, Y).tvalues)


def test_every_way_of_giving_two_clusters_agrees(make):
    frame, g, firm = make(), COLUMNS["g"], COLUMNS["firm"]
    expected = fit(X, Y, cluster=np.c_[np.unique(g, return_inverse=True)[1], firm]).stderr
    for cluster in (["g", "firm"], frame[["g", "firm"]], (g, firm), [frame["g"], "firm"]):
        assert_allclose(fit("y + z ~ a + b", frame, cluster=cluster).stderr, expected)
    assert fit("y ~ a", frame, cluster=g).n_clusters == 3


@pytest.mark.parametrize("formula", ["y ~ a * C(g) + np.log(b)", "y ~ 0 + g + center(a)", "y ~ 1"])
def test_formulas_match_statsmodels(make, formula):
    reference = smf.ols(formula, pd.DataFrame(COLUMNS)).fit()
    found = fit(formula, make())
    order = [term.replace("intercept", "Intercept") for term in found.terms]
    assert_allclose(found.pvalues, reference.pvalues[order])
    assert_allclose(found.r2, reference.rsquared, atol=1e-14)
    assert_allclose(found.predict(make()[:2]), reference.fittedvalues[:2])


def test_nulls_in_a_formula(make):
    frame = make(g=with_gap("g", 3), y=with_gap("y", 5))
    with pytest.raises(NonFiniteError, match=r"X\[3, 0\]"):
        fit("z ~ g", frame)
    found = fit("y + z ~ g + a", frame, missing="drop")
    assert_array_equal(found.nobs, [N - 2, N - 1])
    complete = pd.DataFrame(COLUMNS).drop([3, 5])
    assert_allclose(found.stderr[:, 0], fit("y ~ g + a", complete).stderr)
    assert_array_equal(np.isnan(found.resid[:, 0]).nonzero()[0], [3, 5])
    assert np.isnan(found.predict(frame)[3]).all()


@pytest.mark.parametrize(
    "term", ["center(a)", "scale(a)", "standardize(a)", "I(a > 0)", "np.where(a < 0, 1, 3)"]
)
def test_a_null_under_a_transform_costs_its_own_row(make, term):
    frame = make(a=with_gap("a", 4))
    found = fit(f"y ~ b + {term}", frame, missing="drop")
    expected = fit(f"y ~ b + {term}", pd.DataFrame(COLUMNS).drop(4))
    assert found.nobs == N - 1
    assert_allclose(found.coef, expected.coef)
    assert_allclose(found.predict(frame[:6]), np.insert(expected.fitted[:5], 4, np.nan))


def test_a_formula_may_see_to_its_own_nulls(make):
    frame = make(a=with_gap("a", 4))
    assert fit("y ~ I(a.fillna(0) > 0)", frame).nobs == N
    assert fit("y ~ I(a - np.mean(a.to_numpy()))", frame, missing="drop").nobs == N - 1
    with pytest.raises(InputError, match="No row has a value"):
        fit("y ~ np.log(-b)", frame, missing="drop")
    assert_array_equal(fit("y + z ~ b", make(z=[np.nan] * N), missing="drop").nobs, [N, 0])


def test_a_gap_in_a_formula_is_blamed_on_its_own_term(make):
    with pytest.raises(NonFiniteError, match=r"X\[3, 1\], in the column 'g\["):
        fit("y ~ a + g", make(g=with_gap("g", 3)))
    with pytest.raises(NonFiniteError, match=r"in the column 'np.log\(a\)'"):
        fit("y ~ b + C(g) + np.log(a)", make())


def test_a_formula_means_the_same_in_each_library():
    columns = COLUMNS | {"flag": COLUMNS["a"] > 0, "g": COLUMNS["g"][::-1]}
    pl = pytest.importorskip("polars")
    frames = [pd.DataFrame(columns), pl.DataFrame(columns)]
    frames += [
        frames[0].astype({"g": pd.CategoricalDtype(["absent", "north", "south", "west"])}),
        frames[1].cast({"g": pl.Categorical, "b": pl.Decimal(10, 2)}),
        frames[1].cast({"g": pl.Enum(["absent", "north", "south", "west"])}),
    ]
    expected = fit("y ~ b + g + flag", frames[0])
    for frame in frames:
        found = fit("y ~ b + g + flag", frame)
        assert found.terms == expected.terms
        assert_allclose(found.stderr, expected.stderr)
        assert_allclose(expected.predict(frame), expected.fitted)


def test_dates_in_a_formula(make):
    frame = make(day=np.datetime64("2020-01-01", "ms") + np.arange(N) % 3)
    with pytest.raises(InputTypeError, match="'day' holds dates"):
        fit("y ~ day", frame)
    assert fit("y ~ C(day)", frame).rank == 3


def test_a_dot_is_the_columns_that_nothing_names(make):
    assert fit("y ~ .", make("a", "y", "w", "b"), weights="w").terms == ["intercept", "a", "b"]


def test_columns_named_by_numbers():
    frame, expected = pd.DataFrame(np.c_[X, Y[:, 0]]), fit(X, Y[:, 0])
    for found in (fit(frame, 2), fit([0, 1], 2, data=frame)):
        assert_allclose(found.t_test({1: 1}).effect, expected.coef[2])
        options = {"interval": "prediction", "weights": 2}
        assert_allclose(found.predict(frame, **options), expected.predict(X, **options))
    with pytest.raises(ShapeError):
        fit(frame, [0, 1, 1, 0])


def test_groups_take_one_column(make):
    with pytest.raises(ShapeError, match="Combine several"):
        fit("y ~ a", make(), groups=["g", "firm"])


@pytest.mark.parametrize("cov", ["classical", "HC1", "HC1, not kept"])
@pytest.mark.parametrize(
    ("designs", "targets", "new"),
    [
        ((), (), (4,)),
        ((1,), (3,), (3,)),
        ((1,), (3,), (2, 1)),
        ((2, 1), (2, 3), (3,)),
        ((1, 3), (2, 3), (4, 2, 1)),
        ((3,), (3,), (2, 3)),
    ],
    ids=str,
)
def test_predict_broadcasts_a_stack_of_new_rows(device, monkeypatch, cov, designs, targets, new):
    if cov.endswith("not kept"):
        for module in (model, rows):
            monkeypatch.setattr(module, "KEPT_MEAT", 1)
    random, cov = np.random.default_rng(1), cov.split(",")[0]
    a, b = random.normal(size=(*designs, 20, 2)), random.normal(size=(*targets, 20, 2))
    batch, at = np.broadcast_shapes(targets, new), random.normal(size=(*new, 5, 2))
    whole = fit(device.put(a), device.put(b), cov=cov)
    found = whole.predict(device.put(at), interval="prediction")
    assert_allclose(device.get(whole.predict(at)), device.get(found.mean))
    a, b, at = (np.broadcast_to(some, batch + some.shape[-2:]) for some in (a, b, at))
    for place in np.ndindex(batch):
        expected = fit(a[place], b[place], cov=cov).predict(at[place], interval="prediction")
        assert_allclose([device.get(part)[place] for part in found], expected)


def test_intervals_reread_the_rows_once_for_each_run_of_targets(monkeypatch):
    for module in (model, rows):
        monkeypatch.setattr(module, "KEPT_MEAT", 1)
    found, passes, meat = fit(X, Y, cov="HC0"), [], rows.Rows.meat
    monkeypatch.setattr(rows.Rows, "meat", lambda *given: passes.append(1) or meat(*given))
    found.predict(np.zeros((100_000, 2)), interval="confidence")
    assert len(passes) == 2


@pytest.mark.parametrize("cov", ["classical", "HC1"])
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_rounding_in_an_exact_fit_is_not_tested(device, cov, dtype):
    a = np.c_[np.round(100 * X[:, 0]), X[:, 1]].astype(dtype)
    y = np.c_[np.full(N, 0.1), 2 * a[:, 0], Y[:, 0]].astype(dtype)
    found = fit(device.put(a), device.put(y), cov=cov)
    untested = [[False, True, False], [True, False, False], [True, True, False]]
    assert_array_equal(np.isnan(device.get(found.pvalues)), untested)
    assert_array_equal(np.isnan(device.get(found.t_test("x1").pvalues)), untested[2])
    assert_array_equal(np.isnan(device.get(found.f_test("x1").pvalue)), untested[2])
    assert "the fit is exact" in str(found.summary())


def test_faint_noise_on_a_large_offset_is_still_tested():
    assert_allclose(fit(X, 1e12 + Y).pvalues[1:], fit(X, Y).pvalues[1:], rtol=1e-2)


def test_a_formula_keeps_rows_in_place_under_a_repeated_index():
    frame = pd.DataFrame(COLUMNS | {"a": with_gap("a", 4)}, index=np.arange(N) % 5)
    assert fit("y ~ a + g", frame, missing="drop").nobs == N - 1


def test_nullable_boolean_and_single_precision_columns(make):
    frame = make("y", b=with_gap("b", 7), flag=COLUMNS["a"] > 0)
    frame = frame.convert_dtypes() if isinstance(frame, pd.DataFrame) else frame
    with pytest.raises(NonFiniteError, match=r"X\[7, 0\], in the column 'b', is NaN"):
        fit(frame, "y")
    expected = fit(np.delete(np.c_[X[:, 1], X[:, 0] > 0], 7, 0), np.delete(Y[:, 0], 7))
    assert_allclose(fit(frame, "y", missing="drop").coef, expected.coef)
    single = fit(make(**{n: COLUMNS[n].astype("f") for n in "ay"})[["a", "y"]], "y")
    assert single.stderr.dtype == single.resid.dtype == single.tvalues.dtype == np.float32


def test_predict_matches_columns_by_name(make):
    found = fit(make("a", "b", "y"), "y")
    assert_allclose(found.predict(make("g", "b", "a")), found.fitted)
    with pytest.raises(InputError, match="needs the column 'b'"):
        found.predict(make("a"))
    with pytest.raises(InputError, match=r"did not see.*east"):
        fit("y ~ g", make()).predict(make(g=["east"] * N))
    by_group = fit("y ~ a", make(), groups="g")
    assert_allclose(by_group.predict(make(), groups="g"), by_group.fitted)
    assert by_group.predict(make()).shape == (3, N)
    with pytest.raises(InputError, match="no group east"):
        by_group.predict(make(g=["east"] * N), groups="g")


@pytest.mark.parametrize("name", ["y", "weights", "cluster", "groups"])
def test_indexes_must_agree(name):
    frame = pd.DataFrame(COLUMNS)
    arguments = {"y": frame["y"]} | {name: frame["b"][::-1]}
    with pytest.raises(InputError, match=f"indexes of X and {name} differ"):
        fit(frame[["a"]], **arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: fit(f, "y"), InputTypeError, "column 'g' of X holds String"),
        (lambda f: fit(f, "q"), InputError, "needs the column 'q'"),
        (lambda f: fit(X, "y"), InputTypeError, "no data frame"),
        (lambda f: fit(X), InputTypeError, "needs a target"),
        (lambda f: fit("y ~ a"), InputTypeError, "one data frame"),
        (lambda f: fit("y ~ a", X), InputTypeError, "must be a data frame"),
        (lambda f: fit("a + b", f), InputError, "must have the form"),
        (lambda f: fit("y ~ (a", f), InputError, "cannot be read"),
        (lambda f: fit("y ~ q", f), InputError, "does not suit the frame"),
        (lambda f: fit("g ~ a", f), InputError, "holds categories"),
        (lambda f: fit(X, Y[1:]), ShapeError, r"X has shape \(90, 2\), y has shape \(89, 2\)"),
        (lambda f: fit(X * 1j, Y), InputTypeError, "complex"),
        (lambda f: fit(X, Y, cov="hc3"), InputError, "not known"),
        (lambda f: fit(X, Y, cov="cluster"), InputError, "Pass cluster="),
        (lambda f: fit(X, Y, cov="HC1", cluster=f["g"]), InputError, "of its own"),
        (lambda f: fit(X, Y, cluster=np.ones((N, 3))), ShapeError, "two such columns"),
        (lambda f: fit(X, Y, cluster=with_gap("g", 2)), InputError, r"cluster\[2\] is missing"),
        (lambda f: fit(X, Y, lags=2), InputError, "only to cov='HAC'"),
        (lambda f: fit(X, Y, cov="HAC", lags=-1), InputError, "whole number"),
        (lambda f: fit(X, Y, groups=f["g"], window=5), InputError, "not both"),
        (lambda f: fit(X, Y, window="all"), InputTypeError, "whole number"),
        (lambda f: fit(X, Y, intercept="no"), InputTypeError, "True or False"),
        (lambda f: fit(X, Y).conf_int(95), InputError, "between 0 and 1"),
        (lambda f: fit(X, Y).t_test([1, 0]), ShapeError, "needs 3 numbers"),
        (lambda f: fit(X, Y).t_test("q"), InputError, "terms are"),
        (lambda f: fit(X, Y).f_test(["x0", "x0"]), InputError, "linearly dependent"),
        (lambda f: fit(X, Y).predict(X[0]), ShapeError, "For one row"),
    ],
)
def test_mistakes_are_named(make, call, error, message):
    with pytest.raises(error, match=message):
        call(make())


@pytest.mark.parametrize("cov", ["classical", "HC3", "HAC", "cluster"])
@pytest.mark.parametrize("split", [None, "groups", "window"])
@pytest.mark.parametrize(("n", "d", "k"), [(0, 2, 1), (9, 0, 1), (9, 2, 0), (1, 2, 1)])
def test_empty_input(device, n, d, k, split, cov):
    labels = device.put(np.arange(n) // 3)
    options = {None: {}, "groups": {"groups": labels}, "window": {"window": 4}}[split]
    if cov == "cluster" and n == 1:
        return
    options |= {"cov": cov, "cluster": device.put(np.arange(n)) if cov == "cluster" else None}
    found = fit(device.put(X[:n, :d]), device.put(Y[:n, :k]), intercept=False, **options)
    assert found.pvalues.shape[-2:] == (d, k)
    assert found.resid.shape == (n, k)
    assert found.fvalue.shape == found.loo_risk.shape == found.r2.shape
    assert found.to_dict()["p"].size == found.coef.size
    assert isinstance(str(found.summary()), str)


@pytest.mark.parametrize("cov", ["classical", "HC3", "HAC"])
def test_one_bad_problem_spoils_no_other(device, cov):
    stack, targets = np.stack([X, X]), np.stack([Y, Y])
    stack[1, 4, 0], targets[0, 3, 1] = np.nan, np.inf
    found = fit(device.put(stack), device.put(targets), missing="propagate", cov=cov)
    alone = fit(X, Y[:, 0], cov=cov)
    assert_array_equal(device.get(found.ok), [[True, False], [False, False]])
    for name in ("stderr", "fvalue", "r2", "loo_risk"):
        values = device.get(getattr(found, name))
        assert_allclose(values[0, ..., 0], getattr(alone, name))
        assert np.isnan(values[1]).all()
        assert np.isnan(values[0, ..., 1]).all()


def test_masked_entries_are_gaps():
    hidden = np.ma.masked_equal(np.where(np.arange(N) == 4, -9999, Y[:, 0]), -9999)
    found, expected = fit(X, hidden, missing="drop"), fit(np.delete(X, 4, 0), hidden.compressed())
    assert_allclose([found.r2, found.loo_risk], [expected.r2, expected.loo_risk])


@pytest.mark.parametrize("copied_bytes", [0, fingerprint.COPIED_BYTES])
@pytest.mark.parametrize("change", ["entry", "swap", "target", "weight"])
def test_changed_input_is_noticed(device, monkeypatch, change, copied_bytes):
    monkeypatch.setattr(fingerprint, "COPIED_BYTES", copied_bytes)
    design, y, w = (device.xp.asarray(v.copy()) for v in (X, Y, COLUMNS["w"]))
    found = fit(design, y, weights=w)
    if change == "swap":
        design[:2], y[:2], w[:2] = design[1::-1].copy(), y[1::-1].copy(), w[1::-1].copy()
    else:
        {"entry": design[:, 1], "target": y[:, 1], "weight": w}[change][17] += 1e-7
    for name in ("resid", "fitted", "leverage", "loo_risk"):
        with pytest.raises(InputError, match="changed since the fit"):
            getattr(found, name)
    assert_allclose(device.get(found.f_pvalue), fit(X, Y, weights=COLUMNS["w"]).f_pvalue)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8"])
@pytest.mark.parametrize("targets", [0, slice(2)], ids=["vector", "matrix"])
@pytest.mark.parametrize("kind", ["plain", "no intercept", "dependent", "weighted"])
def test_a_small_fit_finishes_later_from_the_inputs_as_they_were(monkeypatch, kind, targets, dtype):
    design, y = (np.round(100 * part).astype(dtype) for part in (X, Y[:, targets]))
    design = np.column_stack([design, design[:, 0]]) if kind == "dependent" else design
    options = {"intercept": kind != "no intercept"}
    if kind == "weighted":
        options["weights"] = np.arange(len(y)) % 3.0
    found, kept = fit(design, y, **options), fit(design, y, **options)
    monkeypatch.setattr(fingerprint, "COPIED_BYTES", 0)
    expected, close = fit(design, y, **options), {"rtol": 1e-5 if dtype == "f4" else 1e-10}
    assert_allclose(kept.resid, expected.resid, **close)
    for name in ("coef", "stderr"):
        assert getattr(found, name).dtype == getattr(expected, name).dtype
        assert_allclose(getattr(found, name), getattr(expected, name), **close)
    for array in (design, y, options.get("weights", y), found.coef, found.stderr):
        array[...] = -1
    for some in (pickle.loads(pickle.dumps(found)), found):
        for name in ("tvalues", "cov", "r2", "aic", "fvalue", "nobs", "estimable"):
            assert_allclose(getattr(some, name), getattr(expected, name), **close)


def test_a_pickle_keeps_all_but_the_rows(make):
    found = fit("y ~ a + g", make(), cov="HC3")
    again = pickle.loads(pickle.dumps(found))
    assert str(again.summary()) == str(found.summary())
    assert_allclose(again.predict(make()), found.fitted)
    with pytest.raises(InputError, match="needs the rows"):
        _ = again.resid


def test_host_input_on_a_gpu_returns_numpy(emulator):
    options = {"cluster": COLUMNS["firm"], "groups": COLUMNS["g"]}
    found, expected = fit(X, Y, device="cuda", **options), fit(X, Y, **options)
    for name in ("pvalues", "resid", "loo_risk", "fvalue"):
        assert_allclose(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_waits_do_not_grow_with_the_targets(emulator, cov):
    import cupy

    waits = []
    fit(cupy.asarray(X), cupy.asarray(Y))  # the first use of a card tests its kernels
    for k in (4, 400):
        design, targets = cupy.asarray(X), cupy.asarray(np.tile(Y, k // 2))
        before = emulator.all_waits
        _ = fit(design, targets, cov=cov).pvalues
        waits.append(emulator.all_waits - before)
    assert waits[1] <= waits[0]


def test_a_frame_costs_one_copy(make):
    values = RANDOM.normal(size=(20, 200_000))
    frame = type(make())({f"x{j}": column for j, column in enumerate(values)})
    for given, copies in (((values[1:].T, values[0]), 0), ((frame, "x0"), 1)):
        fit(*given, cov="HC1")
        tracemalloc.start()
        fit(*given, cov="HC1")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < (copies + 0.6) * values.nbytes


def test_to_frame(make):
    found = fit("y + z ~ a", make(), groups="g")
    table = found.to_frame()
    assert type(table) is type(make())
    assert " ".join(table.columns) == "group target term coef stderr t p lower upper estimable"
    row = found.to_frame(library="polars").row(6, named=True)
    assert (row["group"], row["target"], row["term"]) == ("south", "z", "intercept")
    assert (row["p"], row["upper"]) == (found.pvalues[1, 0, 1], found.conf_int()[1, 0, 1, 1])


def test_summary(device):
    found = fit(device.put(X), device.put(np.tile(Y, 50)))
    text = str(found.summary(max_fits=2))
    assert "first 2 of 100 fits" in text
    line = next(line for line in text.splitlines() if line.startswith("x1"))
    expected = [found.coef, found.stderr, found.tvalues, found.pvalues, found.conf_int()[..., 0]]
    shown = np.array(line.split()[1:6], float)
    assert_allclose(shown, [device.get(values)[2, 0] for values in expected], rtol=1e-3)


def test_names_stay_text(make):
    name = "<b>\x1b[31m$x^$&"
    found = fit(make("y", **{name: COLUMNS["a"]}, g=["<i>"] * N), "y", groups="g")
    page = found._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<i>" not in page
    assert "\x1b" not in page + str(found.summary())


@pytest.mark.parametrize("n", [N, 200_000])
def test_plot(n):
    matplotlib.use("agg")
    from matplotlib import pyplot

    frame = pd.DataFrame(RANDOM.normal(size=(n, 3)), columns=["a", "y", "$z^$"])
    found = fit(frame, ["y", "$z^$"], groups=np.arange(n) % 2, weights=np.arange(n) % 3)
    figure = found.plot("$z^$")
    figure.canvas.draw()
    assert len(figure.axes) == 4
    assert all(len(dots.get_offsets()) < 6000 for axes in figure.axes for dots in axes.collections)
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [
        ("formulaic", lambda: fit("y ~ a", pd.DataFrame(COLUMNS)), "formula"),
        ("matplotlib.pyplot", lambda: fit(X, Y).plot(), "plot"),
    ],
)
def test_a_missing_library_names_its_extra(monkeypatch, module, call, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"extra \[{extra}\]"):
        call()


def test_a_small_fit_loads_nothing_heavy():
    code = (
        "import sys; from gpulsq.regression.fit import fit;"
        "str(fit([1, 2, 4, 5], [1, 3, 2, 5], cov='HC3').summary());"
        "heavy = {'scipy.stats', 'pandas', 'matplotlib', 'numba', 'narwhals', 'formulaic'};"
        "sys.exit(', '.join(heavy & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
