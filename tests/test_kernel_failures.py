"""Kernels that fail to build, to load or to give known answers: one warning, and the array code."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpulsq
from gpulsq.backend import cpu
from gpulsq.backend.kernels import build, levels, library
from gpulsq.backend.kernels import cpu as cpu_kernels
from gpulsq.backend.kernels.gpu import startup
from gpulsq.backend.kernels.gpu.startup import require_right
from tests.problems import gaussian

A, B = gaussian((300, 4)), gaussian((300,), seed=1)


@pytest.fixture
def self_test(emulator, monkeypatch):
    """Which the `emulator` fixture leaves out."""
    monkeypatch.setattr(startup, "require_right", require_right)


@pytest.mark.parametrize("order", ["forward", "shuffled"])
def test_the_kernels_pass_their_self_test_in_teams_of_several_sizes(
    emulator, cuda, self_test, order
):
    emulator.order = order
    gpulsq.solve(cuda.put(A), cuda.put(B))
    assert len({launch.block for launch in emulator.history if launch.name == "solve"}) > 1
    assert {"sum_chunks", "solve_targets", "sum_scores", "find_edges"} <= set(emulator.calls)


def assert_one_warning_and_right_answers(put, get, says):
    with pytest.warns(RuntimeWarning, match=says) as warned:
        found = [gpulsq.solve(put(A), put(B)).x, gpulsq.solve_rolling(put(A), put(B), 300).x[-1]]
    assert len(warned) == 1
    assert_allclose([get(x) for x in found], [np.linalg.lstsq(A, B)[0]] * 2, rtol=1e-11)


def test_ptx_that_computes_wrongly(emulator, cuda, self_test, monkeypatch):
    wrong = library.code_for(levels.GPU).replace(b"sqrt.rn.f64", b"abs.f64")
    monkeypatch.setattr(library, "code_for", lambda level: wrong)
    assert_one_warning_and_right_answers(cuda.put, cuda.get, "on cuda:0 .*wrong answer")
    emulator.reset_counters()
    gpulsq.solve(cuda.put(A), cuda.put(B))
    assert "solve" not in emulator.calls


def test_a_driver_that_refuses_the_ptx(emulator, cuda, monkeypatch):
    def refuse():
        raise RuntimeError("CUDA_ERROR_UNSUPPORTED_PTX_VERSION")

    monkeypatch.setattr(cuda.xp.cuda, "Module", refuse)
    assert_one_warning_and_right_answers(cuda.put, cuda.get, "UNSUPPORTED_PTX_VERSION")


def test_running_out_of_memory_at_first_does_not_turn_the_kernels_off(emulator, cuda, self_test):
    a, b = cuda.put(A), cuda.put(B)
    emulator.set_memory(free=a.nbytes + b.nbytes + 1000)
    with pytest.raises(gpulsq.DeviceError, match="ran out of memory"):
        gpulsq.solve(a, b)
    emulator.set_memory()
    gpulsq.solve(a, b)
    emulator.reset_counters()
    gpulsq.solve(a, b)
    assert emulator.calls["solve"] == 1


@pytest.fixture
def fresh_cpu(monkeypatch, tmp_path):
    """As in a new process, with a copy of the built kernels."""
    if not library.is_built():
        pytest.skip("needs the built package")
    caches = (cpu._kernels_work, library.is_built, library._engine, library.kernel)
    engine = library._engine()  # its code must outlive the calls that other tests hold
    monkeypatch.setattr(library, "BUILT", shutil.copytree(library.BUILT, tmp_path / "built"))
    monkeypatch.setattr(cpu, "_kernels_failed", False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for cache in caches:
        cache.cache_clear()
    yield engine
    for cache in caches:
        cache.cache_clear()


def test_a_damaged_object_file(fresh_cpu):
    path = library.path_in(library.BUILT, levels.of_this_cpu())
    path.write_bytes(path.read_bytes()[:5000])
    assert_one_warning_and_right_answers(np.asarray, np.asarray, "on the CPU .*is damaged")


def test_cpu_kernels_that_compute_wrongly(fresh_cpu, monkeypatch):
    right = cpu_kernels.solve
    monkeypatch.setattr(
        cpu_kernels, "solve", lambda *given: (s := right(*given))._replace(x=s.x + 1e-8)
    )
    assert_one_warning_and_right_answers(np.asarray, np.asarray, "wrong answer")


def test_a_compiler_that_fails(fresh_cpu, monkeypatch):
    shutil.rmtree(library.BUILT)
    monkeypatch.setattr(build, "_compiler", lambda level: "no_such_compiler")
    with pytest.warns(UserWarning, match="failed to compile"):
        assert build.build() == []
    monkeypatch.setattr(cpu, "COMPILING_WORK", 1)
    assert_one_warning_and_right_answers(np.asarray, np.asarray, "failed to compile")
