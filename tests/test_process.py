"""How gpulsq behaves in a process: imports, compiling, threads, forks, interrupts and leaks."""

import gc
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import gpulsq
from gpulsq.backend import threads
from gpulsq.backend.kernels import levels, library
from tests.problems import gaussian, mixed_stack


def run_script(code, cwd=None, **environment):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd or Path(gpulsq.__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_public_names():
    assert all(hasattr(gpulsq, name) for name in gpulsq.__all__)
    wanted = {"solve", "lstsq", "pinv", "factor", "solve_groups", "solve_rolling", "Solution"}
    assert wanted <= set(gpulsq.__all__)


def test_small_jobs_import_nothing_heavy():
    loaded = run_script("""
        import sys, numpy as np, gpulsq
        rng = np.random.default_rng(0)
        A, b = rng.normal(size=(1000, 5)) + 1e6, rng.normal(size=1000)
        gpulsq.solve(A, b)
        gpulsq.solve(A.reshape(50, 20, 5), b.reshape(50, 20))
        gpulsq.solve_groups(A, b, np.arange(1000) % 7)
        gpulsq.solve_rolling(A, b, 50)
        print(*sys.modules)
    """)
    heavy = {"numba", "cupy", "pandas", "dask", "pyarrow", "matplotlib", "sklearn", "scipy"}
    assert not heavy & set(loaded)


def bare_copy(folder):
    """The package as a checkout has it, with a compiler that hands over the built code at once."""
    package = folder / "gpulsq"
    shutil.copytree(library.BUILT.parents[2], package, ignore=lambda *_: ["__pycache__", "built"])
    library.write_whole(folder / "code.o", library.code_for(levels.of_this_cpu()))
    (package / "backend" / "kernels" / "machine_code.py").write_text(
        "import shutil, sys; shutil.copy('code.o', sys.argv[1]); print('compiled', flush=True)"
    )


STACK = """
    import numpy as np, gpulsq
    A = np.random.default_rng(0).normal(size=({}, 32, 3))
    assert np.allclose(gpulsq.solve(A, A.sum(axis=2)).x, 1)
"""


def test_a_bare_checkout_compiles_once_and_only_for_a_large_job(tmp_path):
    bare_copy(tmp_path)
    runs = [STACK.format(members) for members in (100, 40_000, 40_000)]
    said = [run_script(code, tmp_path, XDG_CACHE_HOME=str(tmp_path)) for code in runs]
    assert said == [[], ["compiled"], []]


def test_a_bare_checkout_works_where_no_cache_can_be_written(tmp_path):
    bare_copy(tmp_path)
    # A file in the folder's place stops even a user whom permissions would not.
    blocked = str(tmp_path / "code.o")
    assert run_script(STACK.format(40_000), tmp_path, XDG_CACHE_HOME=blocked) == ["compiled"]


def blas_threads():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def jobs():
    """One for each way of using threads: none, our own, the kernels' and the BLAS's."""
    shapes = [(100, 5), (3000, 20), (40_000, 80), (20_000, 16, 4), (900, 400)]
    return [(gaussian(shape) + 30, gaussian(shape[:-1], seed=1)) for shape in shapes]


def test_eight_threads_get_the_same_bits_and_leave_the_blas_as_it_was():
    work = jobs()
    alone, before = [gpulsq.solve(A, b).x for A, b in work], blas_threads()
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda job: gpulsq.solve(*job).x, work * 6))
    for found, expected in zip(together, alone * 6, strict=True):
        np.testing.assert_array_equal(found, expected)
    assert blas_threads() == before


def test_the_callers_thread_limit_is_kept():
    with threadpool_limits(1):
        with threads.turn(own_threads=True):
            used = set(threads.each(lambda _: threading.get_ident(), range(50)))
        assert set(blas_threads()) == {1}
    assert used == {threading.get_ident()}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_in_the_middle_of_a_solve_gives_the_same_bits():
    outcome = run_script("""
        import os, threading, warnings, numpy as np, gpulsq
        from gpulsq.backend import threads
        from tests.test_process import blas_threads, jobs
        warnings.simplefilter("ignore")
        work = jobs()
        alone, before = [gpulsq.solve(A, b).x for A, b in work], blas_threads()
        inside, forked = threading.Event(), threading.Event()

        def hold():
            with threads.turn(own_threads=True):
                inside.set()
                forked.wait()

        threading.Thread(target=hold).start()
        inside.wait()
        if (child := os.fork()) == 0:
            same = all(np.array_equal(gpulsq.solve(*job).x, x) for job, x in zip(work, alone))
            os._exit(0 if same and blas_threads() == before else 1)
        forked.set()
        print(os.waitpid(child, 0)[1])
    """)
    assert outcome == ["0"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_an_interrupt_stops_a_solve_that_would_take_hours():
    outcome = run_script("""
        import os, signal, threading, numpy as np, gpulsq
        from tests.test_process import blas_threads
        signal.signal(signal.SIGINT, signal.default_int_handler)
        A = np.lib.stride_tricks.sliding_window_view(np.arange(30_000_000.0) % 977, 300)
        A = np.broadcast_to(A, (2, *A.shape))
        weights = np.broadcast_to(np.array([[1.0], [2.0]]), A.shape[:2])
        before = blas_threads()
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            while True:
                gpulsq.solve(A, A[..., 0], weights=weights)
        except KeyboardInterrupt:
            print(blas_threads() == before, gpulsq.solve([[2.0]], [6.0]).x[0])
    """)
    assert outcome == ["True", "3.0"]


def test_ten_thousand_calls_leak_nothing():
    small, (A, b) = (gaussian((50, 3)), gaussian(50, seed=1)), mixed_stack()

    def calls(count):
        for call in range(count):
            gpulsq.solve(*small)
            if call % 500 == 0:
                gpulsq.solve(A, b, missing="propagate")
        gc.collect()
        return tracemalloc.get_traced_memory()[0], threading.active_count()

    tracemalloc.start()
    try:
        (memory, workers), (later_memory, later_workers) = calls(1000), calls(10_000)
    finally:
        tracemalloc.stop()
    assert later_memory - memory < 50_000
    assert later_workers == workers
