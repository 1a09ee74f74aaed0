"""Fit a level, a trend and seasons to every pixel of a satellite image that is mostly cloud."""

import numpy as np

import gpulsq

dates, pixels = 160, 200 * 200
rng = np.random.default_rng(0)
years = np.sort(rng.uniform(0, 5, dates))
seasons = [wave(2 * np.pi * j * years) for j in (1, 2, 3) for wave in (np.cos, np.sin)]
design = np.column_stack([np.ones(dates), years, *seasons])

truth = rng.normal(size=(8, pixels))
greenness = design @ truth + 0.05 * rng.normal(size=(dates, pixels))
greenness[rng.random(greenness.shape) < 0.91] = np.nan

found = gpulsq.solve(design, greenness, missing="drop")

determined = found.rank == 8
trend_error = np.abs(found.x[1] - truth[1])[determined]
print(f"{determined.sum():,} of {pixels:,} pixels have clear dates enough for all 8 terms")
print(f"median error of their trends: {np.median(trend_error):.3f} a year")
