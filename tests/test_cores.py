"""Thread counts under a container's CPU quota, on a made-up cgroup tree."""

import os
import threading

import pytest
from threadpoolctl import threadpool_limits

from gpulsq.backend import cores, threads
from gpulsq.cli import memory, workers


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        cores.cpu_quota.cache_clear()

    monkeypatch.setattr(cores, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    yield make
    cores.cpu_quota.cache_clear()


def version_1(quota):
    return {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/a", {"other/cpu.max": "100000 100000"}, 64),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/", version_1("400000"), 4),
        ("2:cpu,cpuacct:/", version_1("-1"), 64),
        ("nonsense", {}, 64),
    ],
)
def test_quota(cgroup, membership, files, expected):
    cgroup(membership, files)
    assert cores.usable_cores() == expected


def test_the_blas_keeps_to_the_quota_and_is_restored(cgroup):
    def counts():
        return {library.num_threads for library in threads._turns.libraries}

    cgroup("0::/", {"cpu.max": "200000 100000"})
    for asked, expected in ((4, 2), (1, 1)):
        with threadpool_limits(asked, user_api="blas"):
            with threads.turn(own_threads=False):
                assert counts() <= {expected}
            with threads.turn(own_threads=True):
                assert counts() <= {1}
            assert counts() <= {asked}


def test_the_pool_and_the_reader_keep_to_the_quota(cgroup):
    cgroup("0::/", {"cpu.max": "100000 100000"})
    with threads.turn(own_threads=True):
        used = threads.each(lambda _: threading.get_ident(), range(1000))
    assert set(used) == {threading.get_ident()}
    assert len(set(workers.in_order(lambda _: threading.get_ident(), range(1000), 4))) == 1


@pytest.mark.parametrize(
    ("membership", "name"), [("0::/", "memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")]
)
def test_memory_limit(cgroup, membership, name):
    cgroup(membership, {name: "123456789"})
    assert memory.usable_bytes() == 123456789
