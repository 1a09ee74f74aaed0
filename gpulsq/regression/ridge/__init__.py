"""Ridge paths from one factorization, and the fits behind the scikit-learn estimators."""

from gpulsq.regression.ridge.path import RidgeFit, ridge_cv

__all__ = ["RidgeFit", "ridge_cv"]
