"""How much worse than the best predictor is least squares, as the number of features grows?

With Gaussian features and noise of variance sigma^2, the expected excess loss from n rows is
sigma^2 d / (n - d - 1) for d < n - 1. Past d = n the solver returns the solution of least norm,
whose excess is |beta|^2 (1 - n / d) + sigma^2 n / (d - n - 1). All the trials of one d are one
stacked fit.

    python examples/risk.py [risk.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

from gpulsq.regression.fit import fit

ROWS, TRIALS, SIGMA, SIGNAL = 40, 400, 1.0, 1.0


def simulate(d, random):
    """Means over the trials: the true excess loss, and two estimates of it from the data alone."""
    beta = np.full(d, np.sqrt(SIGNAL / d))
    X = random.standard_normal((TRIALS, ROWS, d))
    y = X @ beta + SIGMA * random.standard_normal((TRIALS, ROWS))
    result = fit(X, y, intercept=False)
    # The features have unit covariance, so the excess loss is the squared error in beta.
    excess = ((result.coef - beta) ** 2).sum(axis=1)
    return excess.mean(), result.loo_risk.mean() - SIGMA**2, result.train_loss.mean() - SIGMA**2


def theory(d):
    if d < ROWS - 1:
        return SIGMA**2 * d / (ROWS - d - 1)
    if d > ROWS + 1:
        return SIGNAL * (1 - ROWS / d) + SIGMA**2 * ROWS / (d - ROWS - 1)
    return np.nan  # the expectation is infinite


def main(path="risk.png"):
    random = np.random.default_rng(0)
    sizes = [2, 6, 10, 15, 20, 25, 29, 32, 34, 46, 48, 52, 58, 66, 80, 100, 120]
    excess, leave_one_out, training = np.transpose([simulate(d, random) for d in sizes])
    print("   d  simulated  theory")
    for d, found in zip(sizes, excess, strict=True):
        print(f"{d:4}  {found:9.3f}  {theory(d):6.3f}")

    figure, axes = plt.subplots(figsize=(7.5, 4.5), layout="constrained")
    every = np.arange(1, sizes[-1] + 1)
    axes.plot(every, [theory(d) for d in every], color="black", linewidth=1, label="theory")
    axes.plot(sizes, excess, "o", label=f"simulated, mean of {TRIALS} fits")
    axes.plot(sizes, leave_one_out, "x", label="leave-one-out estimate")
    axes.plot(sizes, training, ".", color="gray", label="training loss")
    axes.axvline(ROWS, color="gray", linestyle=":", linewidth=1)
    axes.set(xlabel="features d", ylabel="loss above the best predictor's", ylim=(-1.5, 12))
    axes.set_title(f"The risk of least squares from n = {ROWS} rows")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    main(*sys.argv[1:])
