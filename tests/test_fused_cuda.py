"""The fused CUDA kernel: as plain Python, as interpreted PTX, under ptxas, and on a card."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpulsq
from gpulsq.backend import cpu, devices
from gpulsq.backend.kernels import cuda as fused
from gpulsq.backend.kernels import cuda_thread, per_problem
from gpulsq.backend.protocol import Limits, Tile
from gpulsq.errors import DeviceError, NonFiniteError
from gpulsq.options import Options
from gpulsq.problem import Problem
from tests.oracle import assert_solves
from tests.standin import ptx

# Compiling takes seconds, so the compiled routes share the largest shapes with the check of spills.
SHAPES = [(fused.MOST_COLUMNS[k], k) for k in (min(fused.MOST_COLUMNS), max(fused.MOST_COLUMNS))]
D, K = SHAPES[-1]
GOOD, EXACT_FIT, ZERO, ILL, SINGULAR, NAN_IN_A, INF_IN_B, HUGE = range(8)


def as_python(columns, targets, capability):
    local = SimpleNamespace(array=lambda shape, dtype: np.full(shape, np.nan, dtype))

    def thread(block, number, block_size, arguments):
        cuda = SimpleNamespace(grid=lambda axes: block * block_size + number, local=local)
        count = len(Limits._fields)
        kernel = cuda_thread.specialized(cuda, columns, targets)
        kernel(*arguments[:-count], Limits(*arguments[-count:]))

    return thread, "solve_member"


@pytest.fixture
def compiler(monkeypatch):
    """Compiles for sm_90, with no driver."""
    tools = pytest.importorskip("numba_cuda_mlir.tools", reason="needs numba-cuda-mlir")
    if not importlib.import_module("numba_cuda_mlir.cuda").is_available():
        forms = {tuple: (9, 0), str: "sm_90"}
        monkeypatch.setattr(tools, "get_gpu_compute_capability", lambda kind=str: forms[kind])
    return importlib.import_module("gpulsq.backend.kernels.cuda_compiler")


@pytest.fixture
def python(standin, monkeypatch):
    """The stand-in, with the kernel switched on and run as plain Python."""
    monkeypatch.setenv(fused.SWITCH, "1")
    monkeypatch.setattr(fused, "build", as_python)
    monkeypatch.setattr(per_problem, "math", np)  # a card's sqrt gives NaN where Python's raises
    return importlib.import_module("cupy")


@pytest.fixture(params=["python", "ptx", "cupy"])
def xp(request, monkeypatch):
    """CuPy or its stand-in, with the kernel switched on."""
    if request.param == "python":
        return request.getfixturevalue("python")
    if request.param == "cupy":
        if reason := devices.cuda_unavailable_reason() or fused.missing_compiler():
            pytest.skip(f"needs a GPU and a compiler: {reason}")
    else:
        compile_kernel = request.getfixturevalue("compiler").compile_kernel
        request.getfixturevalue("standin")
        monkeypatch.setattr(
            fused, "build", lambda *key: (ptx.Program(compile_kernel(*key).ptx), "")
        )
    monkeypatch.setenv(fused.SWITCH, "1")
    return importlib.import_module("cupy")


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def mixed(d, k, rows=40):
    a, b = gaussian(8, rows, d) * np.logspace(-3, 3, d), gaussian(8, rows, k, seed=1)
    b[EXACT_FIT] = a[EXACT_FIT] @ (gaussian(d, k) / np.logspace(-3, 3, d)[:, None]) + 1e-3 * b[0]
    b[ZERO] = 0
    a[ILL, :, 0] = a[ILL, :, -1] + 1e-3 * a[ILL, :, 0]
    a[SINGULAR, :, 0] = 2 * a[SINGULAR, :, -1]
    a[NAN_IN_A, 3, 0], b[INF_IN_B, 5, -1] = np.nan, np.inf
    a[HUGE] *= 2.0**600
    return a, b


def launch(xp, a, b, weights=None, whiten=False, **options):
    """The kernel alone, with no other route behind it."""
    tile = Tile(a, b, weights)
    limits = Problem(np.eye(2), None, None, Options(**options), "cpu").limits(tile)
    backend = devices.cuda_backend(0)
    solver = backend.fused_solver((len(b), *a.shape[1:], b.shape[2]), work=1)
    with backend.session():
        found = solver(tile, limits._replace(whiten=whiten))
    whitener = found.spaces and xp.asnumpy(found.spaces[0])
    arrays = {name: xp.asnumpy(getattr(found, name)) for name in ("x", "rss", "cond")}
    return SimpleNamespace(whitener=whitener, **arrays)


def member(solution, index):
    fields = ("x", "rss", "rank", "ok")
    return SimpleNamespace(**{name: getattr(solution, name).get()[index] for name in fields})


@pytest.mark.parametrize(("d", "k"), SHAPES)
def test_the_largest_shapes_compile_to_sm_90_without_spills(compiler, tmp_path, d, k):
    wheels = (found for place in sys.path for found in Path(place).glob("nvidia/*/bin/ptxas"))
    if not (ptxas := next(wheels, None) or shutil.which("ptxas")):
        pytest.skip("needs ptxas")
    compiled = compiler.compile_kernel(d, k, "90")
    assert compiled.cubin.startswith(b"\x7fELF")
    assert compiled.name.encode() in compiled.cubin
    (tmp_path / "kernel.ptx").write_text(compiled.ptx)
    command = [ptxas, "-v", "-arch=sm_90", "kernel.ptx"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert re.findall(r"(\d+) bytes spill", said) == ["0", "0"], said


@pytest.mark.parametrize(("d", "k"), SHAPES)
def test_it_accepts_the_easy_members_and_only_those(xp, d, k):
    a, b = mixed(d, k)
    found = launch(xp, xp.asarray(a), xp.asarray(b), whiten=True)
    assert_array_equal(np.flatnonzero(~np.isnan(found.cond)), [GOOD, EXACT_FIT, ZERO])
    for m in (GOOD, EXACT_FIT, ZERO):
        own = SimpleNamespace(x=found.x[m], rss=found.rss[m], rank=d, ok=np.ones(k, bool))
        assert_solves(own, a[m], b[m])
        whitened = a[m] @ found.whitener[m]
        assert_allclose(whitened.T @ whitened, np.eye(d), atol=1e-13)
        assert 0.3 < found.cond[m] / np.linalg.cond(a[m] / np.linalg.norm(a[m], axis=0)) < 1.01


@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_rows_that_do_not_exist_may_hold_anything(xp, ridge):
    a, b, weights = gaussian(3, 40, D), gaussian(3, 40, K, seed=1), 1 + gaussian(3, 40, 1) ** 2
    b[2] = a[2, :, :K] + 1e-3 * b[2]
    weights[:, :2], a[:, 0], b[:, 1] = 0, np.inf, np.nan
    a[:, 2, -1] = b[:, 3] = weights[:, 4] = np.nan
    found = launch(xp, *map(xp.asarray, (a, b, weights)), missing="drop", ridge=ridge)
    assert not np.isnan(found.cond).any()
    for m in range(3):
        own = SimpleNamespace(x=found.x[m], rss=found.rss[m], rank=D, ok=np.ones(K, bool))
        assert_solves(own, a[m, 5:], b[m, 5:], weights=weights[m, 5:, 0], ridge=ridge)


def test_any_strides_and_shared_inputs_give_the_same_bits(xp):
    a, b, weights = gaussian(1, 20, D), gaussian(3, 20, K, seed=1), 1 + gaussian(1, 20, 1) ** 2
    expected = launch(xp, *(xp.asarray(x.repeat(3 // len(x), axis=0)) for x in (a, b, weights)))
    assert not np.isnan(expected.cond).any()
    for layout in (
        xp.asarray,
        lambda x: xp.asarray(x.T.copy()).T,
        lambda x: xp.asarray(x[::-1, ::-1, ::-1].copy())[::-1, ::-1, ::-1],
        lambda x: xp.asarray(x.repeat(2, axis=1).repeat(3, axis=2))[:, 1::2, 2::3],
        lambda x: xp.broadcast_to(xp.asarray(x), (3, *x.shape[1:])),
    ):
        found = launch(xp, *map(layout, (a, b, weights)))
        for name, wanted in vars(expected).items():
            assert_array_equal(getattr(found, name), wanted)


def test_members_fill_several_blocks(xp, monkeypatch):
    monkeypatch.setattr(fused, "BLOCK_THREADS", 2)
    a, b = gaussian(5, 20, D), gaussian(5, 20, K, seed=1)
    assert_allclose(launch(xp, xp.asarray(a), xp.asarray(b)).x, np.linalg.pinv(a) @ b, atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_declined_members_take_the_array_route(xp, dtype):
    a, b = (x[:HUGE].astype(dtype) for x in mixed(D, K))
    a[ILL] = a[GOOD] if dtype == np.float32 else a[ILL]  # its rank is not certain in float32
    with xp.cuda.Stream(non_blocking=True):
        solution = gpulsq.solve(xp.asarray(a), xp.asarray(b), missing="propagate")
        for m in range(len(a)):
            assert_solves(member(solution, m), a[m], b[m], missing="propagate")
        with pytest.raises(NonFiniteError, match=rf"A\[{NAN_IN_A}, 3, 0\]"):
            gpulsq.solve(xp.asarray(a), xp.asarray(b))


def test_gaps_and_weights_per_target(xp):
    d = SHAPES[0][0]
    a, b, weights = gaussian(50, d), gaussian(50, 5, seed=1), 1 + gaussian(50, 5, seed=2) ** 2
    b[::3, 0] = b[::4, 1] = b[3:, 2] = b[:, 3] = np.nan
    found = gpulsq.solve(xp.asarray(a), xp.asarray(b), weights=xp.asarray(weights), missing="drop")
    for t in range(5):
        assert_solves(member(found, (..., t)), a, b[:, t], weights=weights[:, t], missing="drop")


@pytest.mark.parametrize(("d", "k"), [(1, 1), (2, 3), (4, 1)])
def test_small_shapes_and_groups(standin, python, d, k):
    a, b, labels = gaussian(90, d), gaussian(90, k, seed=1), np.arange(90) % 4
    solution = gpulsq.solve_groups(*map(python.asarray, (a, b, labels)))
    assert standin.calls["kernel"]
    for g in range(4):
        assert_solves(member(solution, g), a[labels == g], b[labels == g])


def test_it_is_one_launch_on_the_callers_stream_with_no_wait(standin, python):
    backend, tile = devices.cuda_backend(0), Tile(python.ones((4, 9, 2)), None, None)
    limits = Problem(np.eye(2), None, None, Options(), "cpu").limits(tile)
    python.cuda.get_current_stream().synchronize()
    with python.cuda.Stream(non_blocking=True) as stream:
        tile = tile._replace(b=python.ones((4, 9, 1)))
        standin.reset_counters()
        solved = backend.fused_solver((4, 9, 2, 1), 1)(tile, limits)
    assert (standin.waits, standin.transfers) == (0, 0)
    assert standin.calls["kernel"] == 1
    assert standin.follows(stream, solved.x)
    assert not standin.follows(python.cuda.get_current_stream(), solved.x)


def test_each_card_loads_its_own_kernel(standin, python):
    for device in ("cuda:0", "cuda:1"):
        gpulsq.solve(gaussian(3, 9, 2), gaussian(3, 9), device=device)
    assert standin.calls["kernel"] == 2


def test_unsupported_problems_never_reach_it(standin, python):
    for shape in ((3, 20, max(fused.MOST_COLUMNS.values()) + 1), (3, fused.MOST_ROWS + 1, 2)):
        gpulsq.solve(gaussian(*shape), gaussian(*shape[:2]), device="cuda")
    gpulsq.solve(gaussian(9, 2), gaussian(9), device="cuda")
    gpulsq.solve(gaussian(3, 9, 2), gaussian(3, 9, max(fused.MOST_COLUMNS) + 1), device="cuda")
    gpulsq.solve(gaussian(3, 9, 2), gaussian(3, 9) * 1j, device="cuda")
    assert not standin.calls["kernel"]


def test_by_default_it_runs_only_where_it_has_won(monkeypatch):
    monkeypatch.delenv(fused.SWITCH, raising=False)
    monkeypatch.setattr(fused, "missing_compiler", lambda: None)
    monkeypatch.setattr(fused, "WINS", ())
    assert not fused.is_chosen((1000, 32, 4, 1))
    monkeypatch.setattr(fused, "WINS", (fused.Win(4, 1, range(16, 65), 1000),))
    assert fused.is_chosen((1000, 32, 4, 1))
    others = [(999, 32, 4, 1), (1000, 65, 4, 1), (1000, 32, 5, 1), (1000, 32, 4, 2)]
    assert not any(map(fused.is_chosen, others))
    monkeypatch.setenv(fused.SWITCH, "0")
    assert not fused.is_chosen((1000, 32, 4, 1))


def test_a_missing_compiler_is_an_error_only_under_the_switch(standin, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda_mlir", None)
    monkeypatch.delitem(sys.modules, "gpulsq.backend.kernels.cuda_compiler", raising=False)
    monkeypatch.delenv(fused.SWITCH, raising=False)
    monkeypatch.setattr(fused, "WINS", (fused.Win(2, 1, range(10), 2),))
    a, b = gaussian(3, 9, 2), gaussian(3, 9)
    assert gpulsq.solve(a, b, device="cuda").ok.all()
    for value, message in (("1", r"numba-cuda-mlir.*\[fused\]"), ("yes", "is not known")):
        monkeypatch.setenv(fused.SWITCH, value)
        with pytest.raises(DeviceError, match=message):
            gpulsq.solve(a, b, device="cuda")


def test_the_cpu_kernels_work_beside_it(compiler, monkeypatch):
    compiler.compile_kernel(D, K, "90")
    monkeypatch.setattr(cpu, "COMPILING_WORK", 1)
    a, b = gaussian(64, 20, 3), gaussian(64, 20, 1, seed=1)
    assert cpu.CPU.fused_solver((64, 20, 3, 1), a.size)
    assert_allclose(gpulsq.solve(a, b).x, np.linalg.pinv(a) @ b, atol=1e-13)
