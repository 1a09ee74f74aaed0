"""Track the factor betas of several stocks over a rolling year of trading days."""

import numpy as np

import gpulsq

days, stocks, year = 2520, 20, 252
rng = np.random.default_rng(0)
factors = 0.01 * rng.normal(size=(days, 3))
market_beta = np.linspace(0.5, 1.5, days)[:, None]  # it drifts over the ten years
returns = market_beta * factors[:, :1] + 0.005 * rng.normal(size=(days, stocks))
returns[rng.random(returns.shape) < 0.02] = np.nan  # days without a trade

design = np.column_stack([np.ones(days), factors])
found = gpulsq.solve_rolling(design, returns, year, min_rows=200, missing="drop")

print("year  mean market beta  true, mid-window")
for day in range(year - 1, days, year):
    beta = found.x[day, 1].mean()
    print(f"{day // year + 1:4}  {beta:16.2f}  {market_beta[day - year // 2, 0]:16.2f}")
