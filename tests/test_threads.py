"""Calls after the main thread has ended, and one accumulator that threads share."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpulsq import Accumulator

LATE_CALL = """
import atexit, threading, numpy as np, gpulsq

def call():
    A = np.random.default_rng(0).normal(size=(200_000, 20))
    b = A @ np.arange(20.0)
    found = gpulsq.solve(A, b).x, gpulsq.fit(A, b, cov="HC1").coef[1:]
    print(np.allclose([*found, gpulsq.Accumulator().update(A, b).solve().x], np.arange(20)))
"""
WHEN = {
    "atexit": "atexit.register(call)",
    "thread": "threading.Thread(target=lambda: (threading.main_thread().join(), call())).start()",
}


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("when", WHEN)
def test_a_large_call_after_the_main_thread_has_ended(when, warm):
    script = LATE_CALL + "call()\n" * warm + WHEN[when]
    threads = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | threads
    )
    assert (done.stdout.split(), done.stderr) == (["True"] * (1 + warm), "")


@pytest.mark.parametrize("rows", [100, 20_000], ids=["short chunks", "long chunks"])
def test_threads_that_share_an_accumulator_add_every_row_once(rows):
    random = np.random.default_rng(0)
    A, b = random.normal(size=(160_000, 8)), random.normal(size=160_000)
    total = Accumulator()

    def add(number):
        at = slice(number * rows, (number + 1) * rows)
        if number % 7 == 3:
            total.merge(Accumulator().update(A[at], b[at]))
        else:
            total.update(A[at], b[at])
        if number % 50 == 1:
            seen = pickle.loads(pickle.dumps(total))
            assert seen.fit().nobs == seen.rows

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(add, range(len(A) // rows)))
    finally:
        sys.setswitchinterval(interval)
    assert total.rows == total.fit().nobs == len(A)
    assert_allclose(total.solve().x, np.linalg.lstsq(A, b)[0], rtol=1e-9)
