"""When host input moves to a card by itself."""

import importlib

import numpy as np
import pytest

from gpulsq.backend import devices

# Multiprocessors, and how many times slower float64 is than float32.
DATA_CENTRE, WORKSTATION, LAPTOP = (132, 2), (128, 64), (20, 64)


@pytest.fixture
def chosen(emulator, monkeypatch):
    monkeypatch.delenv("GPULSQ_DEVICE")
    runtime = importlib.import_module("cupy").cuda.runtime

    def chosen(rows, columns, card, cores):
        numbers = (
            runtime.cudaDevAttrMultiProcessorCount,
            runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio,
        )
        own, real = dict(zip(numbers, card, strict=True)), runtime.deviceGetAttribute
        with monkeypatch.context() as patch:
            patch.setattr(runtime, "deviceGetAttribute", lambda n, i: own.get(n) or real(n, i))
            patch.setattr(devices, "usable_cores", lambda: cores)
            arrays = {"A": np.broadcast_to(0.0, (rows, columns))}
            return devices.choose_backend(arrays, None, 2.0 * rows * columns**2).name

    return chosen


@pytest.mark.parametrize("cores", [1, 16])
@pytest.mark.parametrize("columns", [1, 20, 200])
def test_a_narrow_problem_stays_however_tall(chosen, columns, cores):
    assert chosen(10**11, columns, DATA_CENTRE, cores) == "cpu"


def test_a_wide_problem_moves_once_it_repays_loading_cupy(chosen):
    assert chosen(20_000, 1000, DATA_CENTRE, 2) == "cpu"  # measured at 0.16 s there
    assert chosen(200_000, 4000, DATA_CENTRE, 2) == "cuda:0"


def test_it_moves_to_the_current_card(chosen):
    with importlib.import_module("cupy").cuda.Device(1):
        assert chosen(200_000, 4000, DATA_CENTRE, 2) == "cuda:1"
        assert devices.choose_backend({}, "cuda", 0.0).name == "cuda:1"


def test_more_cores_keep_more_on_the_cpu(chosen):
    assert chosen(1_000_000, 10_000, DATA_CENTRE, 8) == "cuda:0"
    assert chosen(1_000_000, 10_000, DATA_CENTRE, 128) == "cpu"


@pytest.mark.parametrize("card", [WORKSTATION, LAPTOP])
def test_a_card_that_is_slow_at_float64_gets_nothing_from_a_desktop(chosen, card):
    assert chosen(10**7, 20_000, card, 8) == "cpu"


def test_a_job_that_no_card_could_win_does_not_look_for_one(chosen, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(devices, "cuda_unavailable_reason", lambda: pytest.fail("CuPy was loaded"))
        assert chosen(10**10, 32, DATA_CENTRE, 1) == "cpu"
