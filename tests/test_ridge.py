"""`ridge_cv` against refits in 220-digit arithmetic, and against brute force."""

import functools
import gc
import tracemalloc

import mpmath
import numpy as np
import pandas as pd
import pytest

from gpulsq.errors import InputError, InputTypeError, NonFiniteError, ShapeError
from gpulsq.regression.ridge import ridge_cv, scores, spectrum, tall, wide

ALPHAS = [0.0, 1e-10, 1e-3, 1.0, 1e4]
exactly = np.vectorize(mpmath.mpf, otypes=[object])


def exact_path(X, y, w, alphas, intercept):
    """Coefficients, intercepts and leave-one-out errors. A penalty of zero is taken as a limit."""
    with mpmath.workdps(220):
        X, y, w = (exactly(part.astype(float)) for part in (X, y, w))
        A = np.column_stack([np.ones(len(X), int), X]) if intercept else X
        coefs, errors = [], []
        for alpha in alphas:
            penalty = np.diag([0] * intercept + [mpmath.mpf(alpha or 1e-70)] * X.shape[1])
            gram = mpmath.matrix((A.T * w @ A + penalty).tolist())
            operator = np.array((gram**-1).tolist()) @ (A.T * w)
            x, leverage = operator @ y, (A * operator.T).sum(axis=1)
            coefs.append(x if intercept else [0, *x])
            errors.append(w @ ((y - A @ x) / (1 - leverage)) ** 2 / w.sum())
        return np.array(coefs, float), np.array(errors, float)


def refit(X, y, w, alpha, intercept=True):
    means, level = (np.average(part, axis=0, weights=w) * intercept for part in (X, y))
    roots = np.sqrt(w)[:, None]
    u, s, vh = np.linalg.svd((X - means) * roots, full_matrices=False)
    gains = np.where(s > 1e-11 * s[0], s / (s * s + alpha + 1e-300), 0)
    coef = vh.T * gains @ (u.T @ ((y - level) * roots))
    return coef, level - means @ coef


def brute_errors(X, y, w, alphas, folds, intercept=True):
    sums = np.zeros((len(alphas), y.shape[1]))
    for train, test in folds:
        for i, alpha in enumerate(alphas):
            coef, level = refit(X[train], y[train], w[train], alpha, intercept)
            sums[i] += w[test] @ (y[test] - X[test] @ coef - level) ** 2
    return sums / sum(w[test].sum() for _, test in folds)


def random_data(n, d, k, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d))
    y = X @ rng.standard_normal((d, k)) + np.geomspace(0.1, 30, k) * rng.standard_normal((n, k))
    return X, y + 3, rng.uniform(0.2, 3, n)


def by_label(labels):
    return [(np.flatnonzero(labels != at), np.flatnonzero(labels == at)) for at in set(labels)]


def spoil(kind, X, y):
    n, d = X.shape
    dummies = np.eye(3)[np.arange(n) % 3]
    if kind == "offsets":
        X += np.geomspace(1e3, 1.75e9, d)
        y += 1e9
    if "units" in kind:
        X *= np.random.default_rng(1).permutation(np.geomspace(1e-12, 1e12, d))
    if "trap" in kind:
        X[:, :3] = dummies
    if kind == "constant":
        X[:, 1], X[:, 2] = 0.1, 0.0
    if "singleton" in kind:
        X[:, 3] = np.arange(n) == 2
    if kind == "outlier":
        X[3, 1] = 1e7
    if kind == "repeated rows":
        X[1] = X[0]
    if kind == "polynomial":
        X[:] = np.linspace(1, 2, n)[:, None] ** np.arange(1, d + 1)
    if kind == "zero":
        X[:] = 0


KINDS = "plain,offsets,units,trap,trap in units,constant,singleton,singleton in units,outlier"
KINDS = [*KINDS.split(","), "repeated rows", "polynomial", "zero"]


@functools.cache
def hard_case(kind, shape, intercept):
    X, y, w = random_data(*shape, 1)
    spoil(kind, X, y)
    return X, y[:, 0], w, *exact_path(X, y[:, 0], w, ALPHAS, intercept)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(16, 6), (7, 6), (6, 9)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_hard_data_against_exact_arithmetic(device, kind, shape, intercept):
    X, y, w, coefs, errors = hard_case(kind, shape, intercept)
    # These are ill-conditioned whatever the units, and lose what any stable method does.
    loose = kind in ("polynomial", "outlier") or (kind == "offsets" and not intercept)
    tolerance = 1e-5 if loose else 1e-8
    inputs = {"intercept": intercept, "weights": device.put(w)}
    found = ridge_cv(device.put(X), device.put(y), ALPHAS, **inputs)
    np.testing.assert_allclose(device.get(found.errors), errors, rtol=tolerance)
    norms = np.linalg.norm(X - intercept * X.mean(axis=0), axis=0) + 1e-30
    for alpha, (level, *coef) in zip(ALPHAS, coefs, strict=True):
        found = ridge_cv(device.put(X), device.put(y), [alpha], **inputs)
        error = np.linalg.norm((device.get(found.coef) - coef) * norms)
        assert error <= tolerance * np.linalg.norm(coef * norms) + 1e-25
        assert device.get(found.intercept) == pytest.approx(level, rel=10 * tolerance)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(23, 4), (14, 30)], ids=str)
@pytest.mark.parametrize("kind", ["none", "count", "labels", "pairs"])
def test_folds_against_refits(device, kind, shape, intercept):
    (X, y, w), n = random_data(*shape, 5), shape[0]
    rows, labels = np.arange(n), np.array(list("bac"))[np.arange(n) % 3]
    pairs = [(rows[:6], rows[6:9]), (np.r_[rows[:9], 2, 2], rows[9:])]
    cv, folds = {
        "none": (None, by_label(rows)),
        "count": (4, [(np.setdiff1d(rows, t), t) for t in np.array_split(rows, 4)]),
        "labels": (labels, by_label(labels)),
        "pairs": (iter(pairs), pairs),
    }[kind]
    alphas = np.array([30, 0, 0.3, 3])
    found = ridge_cv(
        device.put(X), device.put(y), alphas, cv=cv, weights=device.put(w), intercept=intercept
    )
    errors = brute_errors(X, y, w, alphas, folds, intercept)
    np.testing.assert_allclose(device.get(found.errors), errors, rtol=1e-9)
    np.testing.assert_array_equal(device.get(found.alpha), alphas[errors.argmin(axis=0)])
    predicted = device.get(found.predict(device.put(X)))
    np.testing.assert_allclose(found.predict(X), predicted)
    for target, alpha in enumerate(device.get(found.alpha)):
        coef, level = refit(X, y, w, alpha, intercept)
        np.testing.assert_allclose(device.get(found.coef)[:, target], coef[:, target], atol=1e-10)
        np.testing.assert_allclose(predicted[:, target], (X @ coef + level)[:, target], atol=1e-10)


def test_a_level_that_a_fold_never_sees(device):
    X, y, _ = random_data(30, 5, 2)
    labels = np.arange(30) // 10
    X[:, :3] = np.eye(3)[labels]
    found = ridge_cv(device.put(X), device.put(y), ALPHAS, cv=device.put(labels))
    errors = brute_errors(X, y, np.ones(30), ALPHAS, by_label(labels))
    np.testing.assert_allclose(device.get(found.errors), errors, rtol=1e-4)


@pytest.mark.parametrize("targets", [2, 40])
@pytest.mark.parametrize("kind", ["plain", "units", "far first row"])
def test_many_tiles_against_refits(device, monkeypatch, kind, targets):
    monkeypatch.setattr(spectrum, "tile_elements", lambda backend: 1)
    X, y, w = random_data(1500, 4, targets)
    X *= [1, 1e3, 1e-2, 30] if kind == "units" else 1
    X[0] *= 1e4 if kind == "far first row" else 1
    w[0], alphas = 5, [1e-3, 1.0, 1e3]
    found = ridge_cv(device.put(X + 50), device.put(y), alphas, weights=device.put(w), cv=3)
    errors = brute_errors(X, y, w, alphas, by_label(np.arange(1500) // 500))
    np.testing.assert_allclose(device.get(found.errors), errors, rtol=1e-8)
    coef = refit(X, y, w, device.get(found.alpha)[0])[0]
    np.testing.assert_allclose(device.get(found.coef)[:, 0], coef[:, 0], rtol=1e-9)


def test_one_shared_penalty(device):
    X, y, _ = random_data(40, 6, 7)
    alphas = np.geomspace(0.01, 1000, 9)
    own = ridge_cv(device.put(X), device.put(y), alphas)
    shared = ridge_cv(device.put(X), device.put(y), alphas, per_target=False)
    best = alphas[device.get(own.errors).mean(axis=1).argmin()]
    assert len(set(device.get(own.alpha))) > 1
    np.testing.assert_array_equal(device.get(shared.alpha), np.full(7, best))
    np.testing.assert_allclose(device.get(shared.coef), refit(X, y, np.ones(40), best)[0])


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize("shape", [(30, 4), (12, 10)], ids=str)
def test_rows_of_weight_zero_do_not_exist(device, shape, cv):
    X, y, w = random_data(*shape, 2)
    there = np.arange(len(X)) % 4 != 0
    expected = ridge_cv(X[there], y[there], ALPHAS, weights=w[there], cv=cv)
    X[~there], y[~there], w[~there] = np.nan, np.inf, 0
    found = ridge_cv(device.put(X), device.put(y), ALPHAS, weights=device.put(w), cv=cv)
    for name in ("errors", "coef", "intercept"):
        np.testing.assert_allclose(device.get(getattr(found, name)), getattr(expected, name))


@pytest.mark.parametrize("shape", [(300, 5), (20, 40)], ids=str)
def test_single_precision(device, shape):
    X, y, _ = random_data(*shape, 3)
    X, y = (X + 300).astype("f4"), y.astype("f4")
    found = ridge_cv(device.put(X), device.put(y), ALPHAS)
    expected = ridge_cv(X.astype(float), y.astype(float), ALPHAS)
    assert found.coef.dtype == found.intercept.dtype == np.float32
    np.testing.assert_allclose(device.get(found.errors), expected.errors, rtol=1e-6)
    np.testing.assert_allclose(device.get(found.coef), expected.coef, rtol=1e-6)


def test_rounding_noise_in_single_precision_is_not_fitted():
    celsius = np.random.default_rng(0).uniform(0, 30, 500).astype("f4")
    found = ridge_cv(np.column_stack([celsius, celsius + np.float32(273.15)]), 2 * celsius, [0])
    np.testing.assert_allclose(found.coef, [1, 1], rtol=1e-4)


@pytest.mark.parametrize("power", [-600, 600])
@pytest.mark.parametrize("shape", [(20, 4), (6, 9)], ids=str)
def test_extreme_units(shape, power):
    X, y, _ = random_data(*shape, 2)
    found, expected = ridge_cv(X * 2.0**power, y, [0]), ridge_cv(X, y, [0])
    np.testing.assert_allclose(found.coef * 2.0**power, expected.coef)
    np.testing.assert_allclose(found.errors, expected.errors)


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize("shape", [(400, 130), (130, 400)], ids=str)
def test_mixed_gains_and_small_blocks_change_nothing(device, monkeypatch, shape, cv):
    X, y, _ = random_data(*shape, 70)
    alphas = np.geomspace(1e-3, 1e6, 25)
    monkeypatch.setattr(spectrum, "block_elements", lambda backend: 1 << 14)
    found = ridge_cv(device.put(X), device.put(y), alphas, cv=cv)
    monkeypatch.undo()
    monkeypatch.setattr(scores, "LEAST_MIXED_TARGETS", 1000)
    expected = ridge_cv(X, y, alphas, cv=cv, device="cpu")
    np.testing.assert_allclose(device.get(found.errors), expected.errors, rtol=1e-10)
    np.testing.assert_allclose(device.get(found.coef), expected.coef, atol=1e-10)


def test_an_ill_conditioned_design_that_is_too_tall_to_store(monkeypatch):
    X, y, w = random_data(40_000, 6, 2)
    spoil("polynomial", X, y)
    expected = ridge_cv(X, y, ALPHAS, weights=w)
    monkeypatch.setattr(tall, "KEPT_BLOCKS", 0)
    found = ridge_cv(X, y, ALPHAS, weights=w)
    np.testing.assert_allclose(found.errors, expected.errors, rtol=1e-9)
    np.testing.assert_allclose(found.coef, expected.coef, rtol=1e-9)


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize("shape", [(60, 8), (20, 30)], ids=str)
def test_waits_do_not_grow_with_the_targets(emulator, monkeypatch, shape, cv):
    import cupy

    monkeypatch.setattr(spectrum, "block_elements", lambda backend: 1 << 10)
    monkeypatch.setattr(scores, "LEAST_MIXED_RESIDUALS", 0)
    counts = []
    for targets in (40, 800):
        X, y = map(cupy.asarray, random_data(*shape, targets)[:2])
        emulator.reset_counters()
        ridge_cv(X, y, [0.1, 1, 10], cv=cv)
        counts.append((emulator.all_waits, emulator.transfers))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("shape", [(150, 250, 60_000), (200_000, 50, 1)], ids=str)
def test_the_workspace_is_less_than_the_data(shape):
    n, d, k = shape
    rng = np.random.default_rng(0)
    X, y = rng.random((n, d)), rng.random((n, k))
    ridge_cv(X, y[:, :1], [1])  # compiles any kernel
    tracemalloc.start()
    try:
        found = ridge_cv(X, y, [1, 10])
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found.coef.shape == (d, k)
    assert peak - held < X.nbytes + y.nbytes


def test_nothing_large_waits_for_the_garbage_collector():
    X, y, _ = random_data(300, 400, 600)
    gc.disable()
    tracemalloc.start()
    try:
        found = ridge_cv(X, y, np.geomspace(0.1, 1e4, 20), cv=3)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 1.5 * found.coef.nbytes


@pytest.mark.parametrize("cv", [None, 2, [([0, 1, 2], [3])]])
@pytest.mark.parametrize("shape", [(12, 3), (8, 12)], ids=str)
@pytest.mark.parametrize(("name", "at"), [("X", (5, 2)), ("y", (6, 1)), ("weights", (7,))])
def test_non_finite_entries_are_named(device, shape, cv, name, at):
    inputs = dict(zip(("X", "y", "weights"), random_data(*shape, 2), strict=True))
    inputs["weights"][4], inputs[name][at] = 0, np.nan
    with pytest.raises(NonFiniteError, match=rf"{name}\[{', '.join(map(str, at))}\] is NaN"):
        ridge_cv(**{key: device.put(value) for key, value in inputs.items()}, alphas=[1], cv=cv)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"alphas": [1, -1]}, InputError, "not negative"),
        ({"alphas": []}, ShapeError, "list of penalties"),
        ({"X": np.ones((1, 6, 2))}, ShapeError, r"must be \(n, d\)"),
        ({"X": np.ones((6, 2), complex)}, InputTypeError, "complex"),
        ({"y": np.ones(5)}, ShapeError, "y has shape"),
        (
            {"y": np.arange(6) * 1e300, "X": np.eye(6, 2) / 1e20, "alphas": [0]},
            NonFiniteError,
            "overflow",
        ),
        ({"weights": np.zeros(6)}, InputError, "all zero"),
        ({"weights": np.eye(6)[0]}, InputError, "two rows"),
        ({"cv": 7}, InputError, "from 2"),
        ({"cv": [0] * 6}, InputError, "no row to train"),
        ({"cv": [0, 1]}, ShapeError, "one label"),
        ({"cv": [([0, 1], [6])]}, InputError, "6 rows"),
        ({"cv": iter([])}, InputError, "only once"),
    ],
)
def test_refusals(change, error, words):
    X, y, _ = random_data(6, 2, 1)
    with pytest.raises(error, match=words):
        ridge_cv(**{"X": X, "y": y, "alphas": [1]} | change)


def test_shapes():
    X, y, _ = random_data(9, 2, 1)
    found = ridge_cv(X.tolist(), y[:, 0], 2)
    assert found.coef.shape == (2,) and found.errors.shape == (1,) and found.alpha == 2
    assert np.ndim(found.intercept) == 0 and found.predict(X).shape == (9,)
    assert ridge_cv(X, y[:, :0], [1, 2]).errors.shape == (2, 0)
    with pytest.raises(ShapeError, match="2 columns"):
        found.predict(X[:, :1])


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_keep_and_match_their_names(library):
    library = pytest.importorskip(library)
    X, y, w = random_data(24, 2, 2)
    run = np.repeat(list("pqr"), 8).tolist()
    columns = {"a": X[:, 0], "y": y[:, 0], "b": X[:, 1], "z": y[:, 1], "w": w, "run": run}
    frame, expected = library.DataFrame(columns), ridge_cv(X, y, ALPHAS, weights=w, cv=run)
    named = {"weights": "w", "cv": "run"}
    for found in (
        ridge_cv(frame, ["y", "z"], ALPHAS, **named),
        ridge_cv(["a", "b"], ["y", "z"], ALPHAS, data=frame, **named),
        ridge_cv("y + z ~ a + b", frame, ALPHAS, **named),
        ridge_cv(frame[["a", "b"]], frame[["y", "z"]], ALPHAS, weights=frame["w"], cv=frame["run"]),
    ):
        assert (found.terms, found.targets) == (["a", "b"], ["y", "z"])
        np.testing.assert_allclose(found.errors, expected.errors)
        np.testing.assert_allclose(found.predict(frame[["b", "w", "a"]]), expected.predict(X))
    assert (expected.terms, expected.targets) == (["x0", "x1"], ["y0", "y1"])
    single = ridge_cv(frame["a"], frame["y"], ALPHAS)
    np.testing.assert_allclose(single.coef, ridge_cv(X[:, :1], y[:, 0], ALPHAS).coef)
    with pytest.raises(NonFiniteError, match="in the column 'b'"):
        ridge_cv(["a", "b"], "y", 1, data=library.DataFrame(columns | {"b": X[:, 1] * np.nan}))


@pytest.mark.parametrize("name", ["y", "weights", "cv"])
def test_indexes_must_agree(name):
    frame = pd.DataFrame(np.arange(1.0, 13).reshape(6, 2))
    with pytest.raises(InputError, match=f"indexes of X and {name} differ"):
        ridge_cv(frame, alphas=1, **{"y": frame[0]} | {name: frame[1][::-1]})


def test_predict_never_uses_a_masked_entry():
    X, y, _ = random_data(9, 2, 1)
    found = ridge_cv(X, y[:, 0], 1).predict(np.ma.masked_array(X, X[3, 1] == X))
    assert np.isnan(found).nonzero()[0].tolist() == [3]


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("targets", [2, 70])
def test_a_well_conditioned_wide_design_is_never_rotated(device, monkeypatch, targets, intercept):
    monkeypatch.setattr(wide, "graded_svd", None)
    X, y, w = random_data(12, 60, targets)
    folds, alphas = by_label(np.arange(12) // 4), [1e-3, 10.0]
    inputs = device.put(X + 1e4 * intercept), device.put(y), alphas
    found = ridge_cv(*inputs, intercept=intercept, weights=device.put(w), cv=3, per_target=False)
    errors = brute_errors(X, y, w, alphas, folds, intercept)
    np.testing.assert_allclose(device.get(found.errors), errors, rtol=1e-9)
    coef, level = refit(X, y, w, alphas[errors.sum(axis=1).argmin()], intercept)
    np.testing.assert_allclose(device.get(found.coef), coef, atol=1e-9)
    np.testing.assert_allclose(device.get(found.predict(inputs[0])), X @ coef + level, atol=1e-8)


def test_a_row_of_weight_zero_needs_no_fold_label():
    rng = np.random.default_rng(0)
    X, y, runs = rng.normal(size=(13, 2)), rng.normal(size=13), np.r_[np.nan, np.arange(12) % 3]
    found = ridge_cv(X, y, [0.1, 1.0], cv=runs, weights=np.r_[0.0, np.ones(12)])
    without = ridge_cv(X[1:], y[1:], [0.1, 1.0], cv=runs[1:])
    assert np.allclose(found.errors, without.errors, rtol=1e-12, atol=0)
    with pytest.raises(InputError, match="cv"):
        ridge_cv(X, y, [0.1, 1.0], cv=runs)
