"""On a card the weights are checked late, so every way in must still refuse a negative one."""

import numpy as np
import pytest

import gpulsq
from tests.problems import gaussian

CALLS = {
    "solve": lambda A, b, **options: gpulsq.solve(A, b, **options),
    "qr": lambda A, b, **options: gpulsq.solve(A, b, method="qr", **options),
    "factor": lambda A, b, **options: gpulsq.factor(A, **options),
    "groups": lambda A, b, **options: gpulsq.solve_groups(A, b, (b > 0).astype(int), **options),
    "windows": lambda A, b, **options: gpulsq.solve_rolling(A, b, 20, **options),
    "no window": lambda A, b, **options: gpulsq.solve_rolling(A, b, 99, **options),
    "fit": lambda A, b, **options: gpulsq.fit(A, b, cov="HC1", **options),
    "ridge_cv": lambda A, b, weights, missing: gpulsq.ridge_cv(A, b, [1.0], weights=weights),
    "stream": lambda A, b, weights, missing: gpulsq.Accumulator(missing=missing).update(
        A, b, weights
    ),
}


@pytest.mark.parametrize("missing", ["raise", "drop", "propagate"])
@pytest.mark.parametrize("call", CALLS)
def test_a_negative_weight_is_refused(cuda, call, missing):
    A, b, weights = gaussian((40, 3)), gaussian((40,), seed=1), np.ones(40)
    weights[7] = -1
    if missing == "drop":
        A[7, 0] = np.nan
    with pytest.raises(gpulsq.InputError, match=r"weights\[7\] is negative"):
        CALLS[call](cuda.put(A), cuda.put(b), weights=cuda.put(weights), missing=missing)
