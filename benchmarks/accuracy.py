"""Print the correct digits in the worst coefficient of each NIST set, as a Markdown table."""

import os
import sys
from pathlib import Path

import numpy as np
import scipy.linalg

import gpulsq
from tests.oracle import exact
from tests.test_reference import CEILINGS, digits, read_nist

SOLVERS = {
    "NumPy": lambda A, b: np.linalg.lstsq(A, b)[0],
    "SciPy": lambda A, b: scipy.linalg.lstsq(A, b)[0],
    "gpulsq": lambda A, b: gpulsq.solve(A, b).x,
    "`precise=True`": lambda A, b: gpulsq.solve(A, b, precise=True).x,
    "ceiling": lambda A, b: exact(A, b).x,
}


def main():
    if not (folder := os.environ.get("GPULSQ_REFERENCE_DATA")):
        sys.exit("Set GPULSQ_REFERENCE_DATA to a folder that holds nist/Norris.dat and the others.")
    print(f"| set | {' | '.join(SOLVERS)} |\n{'|---' * (len(SOLVERS) + 1)}|")
    for name in CEILINGS:
        A, b, certified, _ = read_nist(Path(folder), name)
        found = (max(0.0, digits(solve(A, b), certified)) for solve in SOLVERS.values())
        print(f"| {name} | {' | '.join(f'{count:.1f}' for count in found)} |")


if __name__ == "__main__":
    main()
