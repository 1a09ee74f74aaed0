"""gpulsq works whatever becomes of NumPy's private linear algebra."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.linalg import _umath_linalg as private
from numpy.testing import assert_allclose

import gpulsq
from gpulsq.backend import cpu, lapack
from tests.oracle import assert_each
from tests.problems import KINDS, gaussian, mixed_stack, part, run


def changed(**functions):
    return SimpleNamespace(**(vars(private) | functions))


CHANGES = {
    "renamed": SimpleNamespace(),
    "raises": changed(inv=np.linalg.inv),
    "other triangle": changed(cholesky_up=private.cholesky_lo),
    "other order": changed(svd=lambda a: private.svd(a)[..., ::-1]),
    "more results": changed(eigvalsh_up=private.eigh_up),
}


@pytest.fixture(params=CHANGES)
def changed_numpy(request, monkeypatch):
    """NumPy's public functions keep their own reference to the module, and go on working."""
    monkeypatch.setattr(np.linalg, "_umath_linalg", CHANGES[request.param])
    monkeypatch.setattr(cpu, "KERNEL_WORK", float("inf"))
    lapack.routines.cache_clear()
    yield
    lapack.routines.cache_clear()


def test_this_numpy_passes_the_self_test():
    assert lapack.routines().inverse is private.inv


@pytest.mark.parametrize("method", ["auto", "svd"])
def test_a_stack_with_members_that_fail(changed_numpy, method):
    A, b = mixed_stack()
    found = run(None, lambda: gpulsq.solve(A, b, method=method, missing="propagate"))
    members = [(kind, part(found, at), A[at], b[at], None) for at, kind in enumerate(KINDS)]
    assert_each(members, missing="propagate")
    assert lapack.routines() is lapack.PUBLIC


def test_many_complex_columns_and_their_singular_values(changed_numpy):
    A, b = gaussian((90, 60), complex), gaussian(90, complex, seed=1)
    for found, expected in zip(gpulsq.lstsq(A, b), np.linalg.lstsq(A, b), strict=True):
        assert_allclose(found, expected, rtol=1e-10)
