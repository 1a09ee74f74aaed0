"""Dask input against the same rows in memory, on threads and on a real cluster."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpulsq
from gpulsq.regression.fit import fit as fit_in_memory
from gpulsq.streaming import is_dask
from tests import problems
from tests.oracle import assert_solves
from tests.problems import dummies, gaussian, row_weights
from tests.test_chunks import FIRMS, ROW, N, assert_same, table

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")
distributed = pytest.importorskip("distributed")
solve, fit = gpulsq.solve, gpulsq.fit


def test_asking_never_imports_dask():
    code = (
        "import sys, gpulsq.streaming as s; assert not s.is_dask(1) and 'dask' not in sys.modules"
    )
    subprocess.check_call([sys.executable, "-c", code])
    series = dd.from_pandas(pd.Series([1.0]))
    assert is_dask(None, da.ones(2)) and is_dask(series) and is_dask([series, "firm"])
    assert not is_dask(np.ones(2), pd.Series([1.0]), "y", [1, 2], None)


@pytest.mark.parametrize("kind", ["good", "kappa 1e9", "duplicate", "dummies", "huge"])
@pytest.mark.parametrize("chunks", [(3, 4), (25, 1), ((0, 2, 0, 58), (1, 3))])
def test_any_chunking(kind, chunks):
    (A, b), weights = problems.member(kind, 60, k=2), row_weights(60)
    found = solve(da.from_array(A, chunks), da.from_array(b, (17, 1)), weights=weights)
    assert_solves(found, A, b, weights=weights)


def test_unknown_chunk_sizes():
    A, b = problems.member("offset", 60)
    keep = gaussian(60, seed=9) > 0

    def filtered(array, rows):
        return da.from_array(array, rows)[da.from_array(keep, rows)]

    for other in (filtered(b, 20), filtered(b, 25), filtered(b, 7), b[keep]):
        assert_solves(solve(filtered(A, 20), other), A[keep], b[keep])
    some = da.from_array(A, (20, 2))[:, da.from_array(np.array([True, False, True, True]), 2)]
    assert_solves(solve(some, b), A[:, [0, 2, 3]], b)


@pytest.mark.parametrize("shape", [(0, 3), (3, 40)])
def test_no_rows_and_wide_input(shape):
    A, b = gaussian(shape), gaussian(shape[0])
    assert_allclose(solve(da.from_array(A, 2), b).x, gpulsq.solve(A, b).x)


def test_errors_give_the_position_in_the_whole():
    A, b = problems.member("NaN in A", 60)
    with pytest.raises(gpulsq.NonFiniteError, match=r"A\[30, 3\] is NaN"):
        solve(da.from_array(A, 7), b)
    with pytest.raises(gpulsq.ShapeError, match="A has 60, b has 59"):
        solve(da.from_array(A, 7), b[1:])
    assert_solves(solve(da.from_array(A, 7), b, missing="drop"), A, b, missing="drop")


@pytest.mark.parametrize("options", [{}, {"cov": "HAC"}, {"cov": "HC3"}])
def test_device_blocks(device, options):
    X, y = table()

    def blocks(array):
        host = da.from_array(array, (100, -1))
        return host.map_blocks(device.put, meta=host._meta)

    with pytest.importorskip("dask").config.set(scheduler="sync"):
        x = device.get(solve(blocks(X), blocks(y)).x)
        found = fit(blocks(X), blocks(y), **options)
    assert_allclose(x, gpulsq.solve(X, y).x)
    assert_same(found, fit_in_memory(X, y, **options), device)


@pytest.fixture
def frame():
    X, y = table(1, gaps=True)
    columns = {"a": X[:, 0], "b": X[:, 1], "n": ROW % 7, "y": y[:, 0], "w": row_weights(N)}
    return pd.DataFrame(columns | {"firm": FIRMS, "year": ROW % 11})


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "w", "ridge": 2.0},
        {"cov": "HC2", "groups": "firm"},
        {"cov": "HAC", "groups": "firm"},
        {"cluster": ["firm", "year"]},
    ],
)
def test_frames_keep_their_names(frame, options):
    arguments, options = (["a", "b", "n"], "y"), options | {"missing": "drop"}
    found = fit(*arguments, data=dd.from_pandas(frame, npartitions=5), **options)
    assert_same(found, fit_in_memory(*arguments, data=frame, **options))
    assert (found.terms, found.targets) == (["intercept", "a", "b", "n"], ["y"])


def test_frames_and_series_are_paired_by_position_and_checked_by_index(frame):
    frame = frame.dropna()
    lazy, X = dd.from_pandas(frame, npartitions=4), frame[["a", "b"]]
    y = dd.from_pandas(frame.y, npartitions=3)
    found = fit(lazy[["a", "b"]], y, cluster=[lazy.firm, frame.year.to_numpy()])
    assert_same(found, fit_in_memory(X, frame.y, cluster=[frame.firm, frame.year]))
    assert_allclose(solve(lazy[["a", "b"]], lazy.y).x, gpulsq.solve(X, frame.y).x)
    with pytest.raises(gpulsq.InputError, match="indexes"):
        fit(lazy[["a", "b"]], frame.y[::-1])
    with pytest.raises(gpulsq.InputTypeError, match="'firm'"):
        fit(lazy, "y")
    with pytest.raises(gpulsq.InputTypeError, match="formula"):
        fit("y ~ a", lazy)


def test_partitions_are_matched_by_column_name(frame):
    frame, dask = frame.dropna(), pytest.importorskip("dask")
    X = frame[["a", "b"]]

    def lazy(*parts):
        return dd.from_delayed([*map(dask.delayed, parts)], meta=X[:0], verify_meta=False)

    swapped = lazy(X[:90], X[90:][["b", "a"]])
    assert_allclose(solve(swapped, frame.y).x, solve(X, frame.y).x)
    assert_same(fit(swapped, frame.y), fit(X, frame.y))
    with pytest.raises(gpulsq.InputError, match="lacks 'b' and adds 'n'"):
        solve(lazy(X[:90], frame[90:][["a", "n"]]), frame.y)


def test_only_the_named_columns_are_computed(frame):
    def fail(partition):
        raise AssertionError("an unused column was computed")

    lazy = dd.from_pandas(frame.dropna(), npartitions=3)
    lazy["unused"] = lazy.a.map_partitions(fail, meta=("unused", float))
    options = {"weights": "w", "cluster": ["firm", "year"]}
    expected = fit(["b", "a"], "y", data=frame.dropna(), **options)
    assert_same(fit(["b", "a"], "y", data=lazy, **options), expected)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((6, 20, 3), (6, 20)), ((5, 1, 20, 3), (1, 4, 20, 2)), ((20, 3), (5, 20, 2))],
)
@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_stacks_map_over_blocks(a_shape, b_shape, missing):
    A, b = gaussian(a_shape), gaussian(b_shape, seed=1)
    if missing == "drop":
        b.flat[3] = np.nan
    lazy = da.from_array(A, 2), da.from_array(b, 3)
    found, expected = solve(*lazy, missing=missing), gpulsq.solve(A, b, missing=missing)
    for name in ("x", "rss", "ok", "rank"):
        assert getattr(found, name).shape == getattr(expected, name).shape
        assert_allclose(getattr(found, name).compute(), getattr(expected, name), atol=1e-13)
    assert_array_equal(found.method, expected.method)
    options = {"missing": missing, "cov": "HC3" if missing == "drop" else "classical"}
    assert_same(fit(*lazy, **options), fit_in_memory(A, b, **options))


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as connected,
    ):
        yield connected


@pytest.fixture
def on_cluster(client):
    with pytest.importorskip("dask").config.set(scheduler=client):
        yield client


def test_a_cluster_gives_the_minimum_norm_solution(on_cluster):
    A, level = dummies(5000, 4)
    found = solve(da.from_array(A, (300, 2)), da.from_array(level + 1.0, 700))
    assert found.rank == 4
    assert_allclose(found.x, [2, -1, 0, 1, 2], atol=1e-13)


def test_a_cluster_fits_a_frame(on_cluster, frame):
    options = {"missing": "drop", "cluster": "year", "groups": "firm", "weights": "w"}
    found = fit(dd.from_pandas(frame, npartitions=10), "y", **options)
    assert_same(found, fit_in_memory(frame, "y", **options))


def test_a_worker_that_ends_mid_run_changes_no_bit(on_cluster, tmp_path):
    A, b = problems.member("duplicate", 2000)
    marker, own = tmp_path / "ended", os.getpid()

    def end_this_worker_once(block, block_id=None):
        if block_id == (10, 0) and os.getpid() != own and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    lazy = da.from_array(A, (100, -1))
    found = solve(lazy.map_blocks(end_this_worker_once, meta=lazy._meta), b)
    assert marker.exists()
    assert_array_equal(found.x, solve(lazy, b).x)
    assert_allclose(found.x, gpulsq.solve(A, b).x, rtol=1e-11)
