"""Public problems with certified answers: NIST's regression sets and two from Harwell-Boeing."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.io

from gpulsq import solve
from tests.oracle import exact
from tests.problems import run

# Correct digits of the exact solution of the data after they are rounded to float64.
CEILINGS = {
    "Norris": 14.1,
    "Pontius": 13.5,
    "NoInt1": 14.7,
    "NoInt2": 15,
    "Filip": 7.9,
    "Longley": 14.6,
    "Wampler1": 15,
    "Wampler2": 13.2,
    "Wampler3": 15,
    "Wampler4": 15,
    "Wampler5": 15,
}
RESIDUAL_NORMS = {"illc1033": 0.752157868699, "well1850": 1.278139346417}


@pytest.fixture(scope="module")
def folder():
    if not os.environ.get("GPULSQ_REFERENCE_DATA"):
        pytest.skip("GPULSQ_REFERENCE_DATA does not name a folder of reference data")
    return Path(os.environ["GPULSQ_REFERENCE_DATA"])


def read_nist(folder, name):
    """A, b, the certified coefficients and the certified residual sum of squares."""
    lines = (folder / "nist" / f"{name}.dat").read_text().splitlines()
    header = "\n".join(lines[30:60])
    certified = np.array(re.findall(r"^\s*B\d+\s+(\S+)", header, re.M), dtype=float)
    rss = float(re.search(r"^Residual +\d+ +(\S+)", header, re.M)[1])
    data = np.loadtxt(lines[60:])
    b, A = data[:, 0], data[:, 1:]
    if A.shape[1] > 1:
        A = np.column_stack([np.ones(len(b)), A])
    elif not name.startswith("NoInt"):
        A = np.vander(A[:, 0], len(certified), increasing=True)
    return A, b, certified, rss


def digits(x, certified):
    return -np.log10(max(np.max(np.abs(x / certified - 1)), 1e-15))


@pytest.mark.parametrize("name", CEILINGS)
def test_the_oracle_reaches_the_ceiling(folder, name):
    A, b, certified, _ = read_nist(folder, name)
    assert digits(exact(A, b).x, certified) == pytest.approx(CEILINGS[name], abs=0.1)


@pytest.mark.parametrize("name", CEILINGS)
def test_nist_by_default(device, folder, name):
    A, b, certified, rss = read_nist(folder, name)
    solution = run(device, solve, A, b)
    assert digits(solution.x, certified) >= (7 if name == "Filip" else 11)
    assert solution.rank == len(certified)
    assert solution.rss == pytest.approx(rss, rel=1e-7, abs=1e-26 * (b @ b))


@pytest.mark.parametrize("name", CEILINGS)
def test_nist_precise(device, folder, name):
    A, b, certified, _ = read_nist(folder, name)
    assert digits(run(device, solve, A, b, precise=True).x, certified) >= CEILINGS[name] - 0.3


@pytest.mark.parametrize("name", RESIDUAL_NORMS)
def test_harwell_boeing(device, folder, name):
    stem = folder / "harwell-boeing" / name
    A = scipy.io.mmread(f"{stem}.mtx.gz", spmatrix=False).toarray()
    b = scipy.io.mmread(f"{stem}_rhs1.mtx.gz", spmatrix=False)[:, 0]
    solution = run(device, solve, A, b)
    assert solution.rank == A.shape[1]
    assert np.linalg.norm(A @ solution.x - b) == pytest.approx(RESIDUAL_NORMS[name], rel=1e-10)
    assert np.sqrt(solution.rss) == pytest.approx(RESIDUAL_NORMS[name], rel=1e-9)
