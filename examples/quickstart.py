"""Fit a drifting sensor, with the raw time stamps and a full set of dummies, as data comes."""

import time

import numpy as np

import gpulsq

rows = 200_000
rng = np.random.default_rng(0)
seconds = 1.75e9 + np.arange(rows) / 10
site = np.eye(3)[rng.integers(3, size=rows)]  # with the intercept, one column too many
A = np.column_stack([np.ones(rows), seconds, site])
b = 0.002 * (seconds - seconds[0]) + site @ [1.0, 2.0, 3.0] + rng.normal(size=rows)

device = gpulsq.default_device()
print(f"Running on {device}")
start = time.perf_counter()
found = gpulsq.solve(A, b, device=device.split()[0])
print(f"{rows:,} rows in {time.perf_counter() - start:.2f} s, the first call's loading included")
print(f"rank {found.rank} of {A.shape[1]}, by {found.method}")
print("true drift      0.002000")
print(f"gpulsq          {found.x[1]:.6f}")
print(f"numpy's lstsq   {np.linalg.lstsq(A, b)[0][1]:.6f}")
