"""gpulsq and its peers. Each imports its library only when asked, so that any may be missing."""

from dataclasses import replace
from functools import partial
from operator import attrgetter, itemgetter

import numpy as np

from benchmarks.model import Call, Contender


def contender(name, role="peer", library="cupy"):
    return lambda prepare: Contender(name, prepare, role, library=library)


def _on_gpu(data):
    return not isinstance(data.A, np.ndarray)


def namespace(data):
    if _on_gpu(data):
        import cupy

        return cupy
    return np


def _is_per_target(data):
    return "weights" in data.options or "missing" in data.options


def ours(function):
    def prepare(data):
        import gpulsq

        solve = getattr(gpulsq, function)
        # Host data would otherwise be free to move to a GPU, in a table of CPU times.
        options = data.options | ({} if _on_gpu(data) else {"device": "cpu"})
        return Call(lambda: solve(data.A, data.b, **options), attrgetter("x"))

    return Contender("gpulsq", prepare, "ours")


def ours_from_the_host(name, role, device):
    def prepare(data):
        import gpulsq

        return Call(lambda: gpulsq.solve(data.A, data.b, device=device), attrgetter("x"))

    return Contender(name, prepare, role)


def without_singular_members(ours):
    return replace(ours, name="gpulsq, none singular", role="aside", data=attrgetter("regular"))


@contender("numpy")
def numpy_lstsq(data):
    return Call(lambda: np.linalg.lstsq(data.A, data.b), itemgetter(0))


@contender("scipy gelsy")
def scipy_gelsy(data):
    from scipy.linalg import lstsq

    return Call(lambda: lstsq(data.A, data.b, lapack_driver="gelsy"), itemgetter(0))


@contender("cupy")
def cupy_lstsq(data):
    if not _on_gpu(data):
        raise ImportError("CuPy runs only on a GPU")
    lstsq = namespace(data).linalg.lstsq
    return Call(lambda: lstsq(data.A, data.b), itemgetter(0))


def _weighted_stack(xp, A, b, weights):
    """One problem for each target, which is how a solver without weights has to take them."""
    seen = xp.isfinite(b.T)
    root = seen if weights is None else xp.sqrt(weights.T)
    return A * root[..., None], xp.where(seen, b.T, 0) * root


def _arrays(data):
    """A, b, and the weights, the labels or the rows of each window."""
    if window := data.options.get("window"):
        xp = namespace(data)
        return data.A, data.b, xp.arange(len(data.A) - window + 1)[:, None] + xp.arange(window)
    return data.A, data.b, data.options.get("weights", data.options.get("groups"))


def _as_stacks(xp, solve, data):
    """A function of `_arrays` that does the job with a `solve` for one problem or a stack."""
    if _is_per_target(data):
        return lambda A, b, weights: solve(*_weighted_stack(xp, A, b, weights)).T
    if "groups" in data.options:
        # All groups have one size, which spares the peers any padding.
        count = int(data.options["groups"].max()) + 1

        def by_group(A, b, labels):
            rows = xp.argsort(labels).reshape(count, -1)
            return solve(A[rows], b[rows])

        return by_group
    if "window" in data.options:

        def by_window(A, b, rows):
            # The first rows end no window, and are never checked.
            return xp.concatenate([A[: rows.shape[1] - 1], solve(A[rows], b[rows])])

        return by_window
    return lambda A, b, _: solve(A, b)


@contender("torch gels", library="torch")
def torch_gels(data):
    import torch

    def solve(A, b):
        vectors = b.ndim < A.ndim
        x = torch.linalg.lstsq(A, b[..., None] if vectors else b, driver="gels").solution
        return x[..., 0] if vectors else x

    arrays = [None if array is None else torch.from_dlpack(array) for array in _arrays(data)]
    return Call(partial(_as_stacks(torch, solve, data), *arrays))


@contender("jax", library="jax")
def jax_lstsq(data):
    import jax

    jax.config.update("jax_enable_x64", True)
    if not _on_gpu(data):
        jax.config.update("jax_platforms", "cpu")
    jnp = jax.numpy
    convert = jnp.from_dlpack if _on_gpu(data) else jnp.asarray
    arrays = [None if array is None else convert(array) for array in _arrays(data)]

    def one(A, b):
        return jnp.linalg.lstsq(A, b)[0]

    def solve(A, b):
        return jax.vmap(one)(A, b) if A.ndim == 3 else one(A, b)

    compiled = jax.jit(_as_stacks(jnp, solve, data))
    return Call(lambda: compiled(*arrays).block_until_ready())


@contender("normal equations by hand", "aside")
def normal_equations(data):
    xp, A, b = namespace(data), data.A, data.b
    n, d = A.shape[-2:]

    def per_target():
        seen = xp.isfinite(b)
        weights = data.options.get("weights", seen)
        grams = weights.T @ (A[:, :, None] * A[:, None, :]).reshape(n, d * d)
        sums = xp.where(seen, weights * b, 0).T @ A
        return xp.linalg.solve(grams.reshape(-1, d, d), sums[..., None])[..., 0].T

    def stacked():
        transposed = A.swapaxes(1, 2)
        return xp.linalg.solve(transposed @ A, transposed @ b[..., None])[..., 0]

    if _is_per_target(data):
        return Call(per_target)
    if A.ndim == 3:
        return Call(stacked)
    if n < d:
        return Call(lambda: A.T @ xp.linalg.solve(A @ A.T, b))
    return Call(lambda: xp.linalg.solve(A.T @ A, A.T @ b))


@contender("pinv(A) @ B", "aside")
def pinv_times_b(data):
    return Call(lambda: np.linalg.pinv(data.A) @ data.b)


def _frame(data, **more):
    import polars

    columns = {f"x{j}": column for j, column in enumerate(data.A.T)}
    return polars.DataFrame({**columns, "y": data.b, **more}), list(columns)


def _coefficients(lists, d):
    """A column of lists as a matrix, with NaN where a regression gave no answer."""
    return np.column_stack([lists.list.get(j, null_on_oob=True).to_numpy() for j in range(d)])


@contender("polars-ds")
def polars_groups(data):
    from polars_ds import lin_reg

    frame, names = _frame(data, group=data.options["groups"])
    return Call(
        lambda: frame.group_by("group").agg(lin_reg(*names, target="y").alias("x")),
        lambda result: _coefficients(result.sort("group")["x"], len(names)),
    )


@contender("polars-ds")
def polars_windows(data):
    from polars_ds import rolling_lin_reg

    frame, names = _frame(data)
    fit = rolling_lin_reg(*names, target="y", window_size=data.options["window"])
    return Call(
        lambda: frame.select(fit),
        lambda result: _coefficients(result.to_series().struct.field("coeffs"), len(names)),
    )
