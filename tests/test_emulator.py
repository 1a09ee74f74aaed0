"""The emulator runs kernels rightly, and each of its checks catches a small faulty kernel."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.emulator import (
    AddressError,
    BarrierError,
    LaunchError,
    RaceError,
    ReadOnlyError,
    UninitialisedError,
)

ORDERS = ["forward", "reverse", "shuffled"]

# A body sees the arrays x and y, the integer n, its thread's number t, and dynamic shared memory s.
SOURCE = """
__device__ void copy_async(double *target, const double *source, int size = 8) {
    unsigned address = __cvta_generic_to_shared(target);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                 :: "r"(address), "l"(source), "r"(size) : "memory");
}
__device__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
__device__ __noinline__ double twice(const double *place) { return 2 * *place; }

extern "C" __global__ void trial(double *x, double *y, int n) {
    extern __shared__ double s[];
    const int t = threadIdx.y * blockDim.x + threadIdx.x;
    const unsigned ALL = 0xffffffff;
    BODY
}
"""


@pytest.fixture
def cupy(emulator):
    return importlib.import_module("cupy")


@pytest.fixture
def run(emulator, cupy):
    """Launches a body, with x = 0, 1, 2... and y = 0 unless they are given. Returns y."""

    def run(body, x=None, y=None, n=0, grid=(1,), block=(32,), shared=256):
        x = cupy.asarray(np.arange(32.0)) if x is None else x
        y = cupy.asarray(np.zeros(32)) if y is None else y
        kernel = cupy.RawKernel(SOURCE.replace("BODY", body), "trial")
        emulator.reset_counters()
        kernel(grid, block, (x, y, np.int32(n)), shared_mem=shared)
        return y.get()

    return run


def raises(error, text):
    return pytest.raises(error, match=f"^trial.*{text}")


# Addresses.


@pytest.mark.parametrize("n", [1, -1, 64, 1 << 24, -(1 << 24)])
@pytest.mark.parametrize(
    ("body", "access"),
    [
        ("y[t] = x[t + n];", "read"),
        ("y[t + n] = x[t];", "write"),
        ("atomicAdd(&y[t + n], x[t]);", "write"),
        ("s[t] = x[t]; __syncwarp(); y[t] = s[t + n];", "read"),
        ("s[t + n] = x[t]; __syncwarp(); y[t] = s[t];", "write"),
        ("copy_async(&s[t], &x[t + n]); wait_for_copies(); y[t] = s[t];", "read"),
        ("copy_async(&s[t + n], &x[t]); wait_for_copies(); y[t] = s[t + n];", "write"),
    ],
)
def test_an_access_out_of_bounds(run, body, access, n):
    with raises(AddressError, f"a {access} of 8 bytes out of bounds"):
        run(body, n=n)
    assert_array_equal(run(body), np.arange(32))


def test_an_error_says_where(run):
    where = r"block \(0, 0, 0\), thread \(7, 3, 0\).*byte 256 of an allocation of 256.*ld\.global"
    with raises(AddressError, where):
        run("y[t] = x[t + n];", n=1, block=(8, 4))


def test_bounds_are_exact_to_the_byte(run, cupy):
    body, three_bytes = "y[t] = ((char *)x)[n];", cupy.ones(3, np.int8)
    assert_array_equal(run(body, x=three_bytes, n=2), 1)
    with raises(AddressError, "at byte 3 of an allocation of 3"):
        run(body, x=three_bytes, n=3)


@pytest.mark.parametrize(
    ("body", "n"),
    [
        ("y[t] = *(double *)((char *)x + n);", 4),
        ("*(double *)((char *)s + n) = 1;", 4),
        ("double2 pair = *(double2 *)(x + n); y[t] = pair.x + pair.y;", 1),
        ("*(double2 *)(y + n) = make_double2(1, 2);", 1),
    ],
)
def test_a_misaligned_access(run, body, n):
    run(body)
    with raises(AddressError, "misaligned"):
        run(body, n=n)


def test_a_local_array_out_of_bounds(run):
    body = "double own[8]; for (int i = 0; i < 8; i++) own[i] = x[i]; y[t] = own[n];"
    assert_array_equal(run(body, n=5), 5)
    with raises(AddressError, "local memory"):
        run(body, n=8)


def test_freed_memory_and_null(run, cupy):
    for address in (cupy.ones(32).data.ptr, 0):
        with raises(AddressError, "not device memory, or was freed"):
            run("y[t] = x[t];", x=np.uint64(address))


def test_a_write_to_an_input(emulator, run, cupy):
    y = cupy.ones(32)
    emulator.protect(y)
    with raises(ReadOnlyError, "read-only"):
        run("y[t] = x[t];", y=y)


# Uninitialised memory.


def test_uninitialised_global_memory(emulator, run, cupy):
    x = cupy.empty(32)
    x[:31] = 1
    for copy in (x, x.copy(), x[::-1].copy()):
        with raises(UninitialisedError, "global memory"):
            run("y[t] = x[t];", x=copy)
    assert_array_equal(run("y[t] = x[t / 2];", x=x[::-1].copy()[::-1].copy()), 1)
    emulator.check_uninitialised = False
    assert_array_equal(run("y[t] = x[t];", x=x), [1] * 31 + [np.nan])


def test_shared_memory_is_uninitialised_in_each_block(run):
    body = "if (blockIdx.x == 0) s[t] = 1; __syncthreads(); y[t] = s[t];"
    run(body)
    with raises(UninitialisedError, r"block \(1, 0, 0\).*shared memory"):
        run(body, grid=(2,))


# Barriers.

# Each is right only while n is 0.
MISSING_BARRIERS = {
    "read after write": "s[t] = x[t]; if (!n) __syncwarp(); y[t] = s[t ^ 1];",
    "write after read": "s[t] = 1; __syncwarp(); y[t] = s[t ^ 1]; if (!n) __syncwarp(); s[t] = 2;",
    "write after write": "s[t] = 1; if (!n) __syncwarp(); s[t ^ 1] = 2;",
    "half a warp": "s[t] = x[t]; __syncwarp(0xffffu << (t & 16)); y[t] = s[t ^ (n ? 16 : 1)];",
    "a shuffle": "s[t] = 1; y[t] = __shfl_xor_sync(ALL, t, 1); if (!n) __syncwarp(); s[t ^ 1] = 2;",
    "part of a word": "s[t] = 0; __syncwarp(); ((float *)s)[2 * t + 1] = 1; if (!n) __syncwarp();"
    "y[t] = s[t ^ 1];",
    "no wait": "copy_async(&s[t], &x[t]); if (!n) wait_for_copies(); __syncwarp(); y[t] = s[t];",
    "a wait after the barrier": "copy_async(&s[t], &x[t]); __syncwarp(); wait_for_copies();"
    "if (!n) __syncwarp(); y[t] = s[t ^ 1];",
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("fault", MISSING_BARRIERS)
def test_a_missing_barrier_is_caught_in_any_order(emulator, run, fault, order):
    emulator.order = order
    run(MISSING_BARRIERS[fault])
    with raises((RaceError, UninitialisedError), "shared memory"):
        run(MISSING_BARRIERS[fault], n=1)


def test_a_warps_barrier_does_not_order_two_warps(run, cupy):
    body = """s[t] = 0; __syncthreads(); s[t] = 1 + t;
              if (n) __syncwarp(); else __syncthreads(); y[t] = s[t ^ 32];"""
    options = {"y": cupy.empty(64), "block": (64,), "shared": 512}
    assert_array_equal(run(body, **options), 1 + (np.arange(64) ^ 32))
    with raises(RaceError, "no barrier"):
        run(body, n=1, **options)


@pytest.mark.parametrize("order", ORDERS)
def test_what_is_no_race(emulator, run, order):
    emulator.order = order
    assert_array_equal(run("s[n] = 5; y[t] = s[0];"), 5)  # all store the same value
    relay = """if (t == 0) s[0] = 7;
               if (t < 2) __syncwarp(3);
               if (t == 1 || t == 2) __syncwarp(6);
               if (t == 2) y[0] = s[0];"""
    assert run(relay)[0] == 7
    neighbours_bytes = "((char *)s)[t] = t; __syncwarp(); y[t] = ((char *)s)[31 - t];"
    assert_array_equal(run(neighbours_bytes), np.arange(32)[::-1])


@pytest.mark.parametrize("meeting", ["__syncthreads()", "__syncwarp()", "__shfl_sync(ALL, t, 0)"])
def test_a_barrier_that_some_threads_never_reach(run, meeting):
    run(body := f"if (t >= n) {meeting};")
    with raises(BarrierError, "reach this"):
        run(body, n=1)


def test_masks_that_do_not_agree(run):
    with raises(BarrierError, "not in its own mask"):
        run("__syncwarp(n);", n=0xFFFF)
    with raises(BarrierError, "never reach"):
        run("if (t < 3) __syncwarp(t ? 7 : 3);")


@pytest.mark.parametrize(("grid", "block"), [((1,), (8, 4)), ((32,), (1,))])
def test_threads_and_blocks_run_in_the_order_asked(emulator, run, grid, block):
    def turns(order, seed=0):
        emulator.order, emulator.seed = order, seed
        body = "__syncwarp(); y[t + blockIdx.x] = atomicAdd(x, 1.0);"
        return run(body, grid=grid, block=block).tolist()

    assert turns("forward") == turns("reverse")[::-1] == list(range(32))
    assert turns("shuffled") == turns("shuffled") != turns("shuffled", seed=1)
    assert sorted(turns("shuffled")) == list(range(32))


# Launches.


def test_more_than_48_kib_of_shared_memory_must_be_asked_for(cupy):
    kernel = cupy.RawKernel(SOURCE.replace("BODY", "s[n] = 3; __syncwarp(); y[t] = s[n];"), "trial")
    most = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
    assert most == 232_448
    arguments = (cupy.zeros(1), y := cupy.zeros(1), np.int32(most // 8 - 1))
    with raises(LaunchError, "limit of 49152"):
        kernel((1,), (1,), arguments, shared_mem=49_153)
    with raises(LaunchError, "no card allows"):
        kernel.max_dynamic_shared_size_bytes = most + 1
    kernel.max_dynamic_shared_size_bytes = most
    kernel((1,), (1,), arguments, shared_mem=most)
    assert y.item() == 3


@pytest.mark.parametrize("shape", [{"grid": (1, 65_536)}, {"block": (33, 32)}])
def test_a_grid_that_no_card_runs(run, shape):
    with raises(LaunchError, "no card runs"):
        run("", **shape)


def test_a_trap(run):
    with raises(LaunchError, "trapped"):
        run("if (t == 5) __trap();")


def test_a_launch_is_recorded_with_each_sector_once(emulator, run):
    run("y[t % 4] = x[t] + x[31 - t];", grid=(3, 2), block=(8, 4))
    (launch,) = emulator.history
    assert (launch.name, launch.grid, launch.block) == ("trial", (3, 2, 1), (8, 4, 1))
    assert emulator.traffic_by_name == {"trial": 256 + 32}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[t] = x[t];", 1),
        ("y[t] = x[t + 1];", 8 / 9),
        ("y[t] = x[2 * t];", 1 / 2),
        ("y[t] = x[0];", 1 / 4),
        ("for (int i = 0; i < n; i++) y[t] += x[32 * i + t];", 1),
        ("for (int i = 0; i < n; i++) y[t] += x[n * t + i];", 1 / 4),  # though all of x is used
        ("copy_async(&s[t], &x[t]); wait_for_copies();", 1),
        ("copy_async(&s[t], &x[t], t % 2 * 8); wait_for_copies();", 1 / 2),
    ],
)
def test_coalescing(emulator, run, cupy, body, expected):
    emulator.log_loads, x = True, cupy.ones(256)
    run(body, x=x, n=8, grid=(2,))
    assert emulator.coalescing(x) == emulator.coalescing(x, "trial") == pytest.approx(expected)


# What instructions compute.

LANES = np.arange(32)
RESULTS = {
    "y[t] = __shfl_xor_sync(ALL, x[t], 5);": LANES ^ 5,
    "y[t] = __shfl_sync(ALL, x[t], 2, 8);": LANES // 8 * 8 + 2,
    "y[t] = __shfl_up_sync(ALL, x[t], 3);": np.where(LANES < 3, LANES, LANES - 3),
    "y[t] = __shfl_down_sync(ALL, x[t], 3, 16);": np.where(LANES % 16 > 12, LANES, LANES + 3),
    "y[t] = __ballot_sync(ALL, t < 3) + 8 * __any_sync(ALL, t) + 16 * __all_sync(ALL, t);": 15,
    "s[t] = x[t]; y[t] = twice(&s[t]) + twice(&x[t]);": 4 * LANES,
    "copy_async(&s[t], t % 2 ? &x[t] : 0, t % 2 * 8); wait_for_copies(); y[t] = s[t];": LANES
    * (LANES % 2),
    "int *i = (int *)x; atomicMax(i, t); atomicOr(i + 1, 64); __syncwarp(); y[t] = *i + i[1];": 95,
    "y[t] = __dadd_ru(1 + x[t], 1e-30);": np.nextafter(1.0 + LANES, 99),
    "y[t] = (int)(1e300 * (x[t] - 1));": np.clip(1e300 * (LANES - 1), -(2**31), 2**31 - 1),
    "y[t] = (t - 16) / (n - 5) + 100 * ((t - 16) % (n + 5));": np.trunc((LANES - 16) / -5)
    + 100 * np.fmod(LANES - 16, 5),
    "y[t] = __popc(t) + __clz(t);": [int(t).bit_count() + 32 - int(t).bit_length() for t in LANES],
}


@pytest.mark.parametrize("body", RESULTS)
def test_what_a_kernel_computes(run, body):
    assert_array_equal(run(body), RESULTS[body])


def test_a_product_on_tensor_cores(run, cupy):
    body = """double c = 1, d = 1;
              asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                  : "+d"(c), "+d"(d) : "d"(x[t]), "d"(x[31 - t]));
              y[2 * t] = c, y[2 * t + 1] = d;"""
    a, b = LANES.reshape(8, 4), LANES[::-1].reshape(8, 4).T
    assert_array_equal(run(body, y=cupy.empty((8, 8))), 1 + a @ b)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log", "sin", "sqrt", "arctan"])
def test_cudas_own_mathematics_agrees_with_numpys(cupy, name, dtype):
    x = np.geomspace(1e-6, 80 if name == "exp" else 1e30, 200, dtype=dtype)
    found = getattr(cupy, name)(cupy.asarray(x)).get()
    assert_allclose(found, getattr(np, name)(x.astype(float)), rtol=3 * np.finfo(dtype).eps)
