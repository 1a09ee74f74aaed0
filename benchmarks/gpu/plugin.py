"""A pytest plugin that runs a card's tests, the most important first, and sends each
result at once. A test that needs a package which the machine lacks is skipped."""

import os
import re
import sys

import pytest

from benchmarks.gpu.child import send

FIRST = ("lstsq", "card", "stacks", "promises", "groups", "windows", "fit", "products", "backend")
LACKING = re.compile(r"ModuleNotFoundError: No module named '(?!gpulsq|tests|cupy)([\w.]+)'")


def pytest_addoption(parser):
    parser.addoption("--only", default="", help="a regex for the tests' names")


def pytest_collection_modifyitems(config, items):
    def is_chosen(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        on_card = parameters.get("device") == "cuda" or "cuda" in item.fixturenames
        return on_card and re.search(config.getoption("only"), item.nodeid)

    def rank(item):
        ranks = (i for i, name in enumerate(FIRST) if item.path.name.startswith(f"test_{name}"))
        return next(ranks, len(FIRST))

    items[:] = sorted(filter(is_chosen, items), key=rank)


def pytest_collection_finish(session):
    send(count=len(session.items))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids):
    send(count=len(ids))


def _skipped_if_lacking(report):
    if report.failed and (lacking := LACKING.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"no {lacking[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skipped_if_lacking((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skipped_if_lacking((yield))


def _send(report, **more):
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    send(name=report.nodeid, outcome=report.outcome, text=text, **more)


def pytest_collectreport(report):
    if not report.passed:
        _send(report, whole_file=True)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _send(report, whole_file=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """After a fault on the card, all later tests in a process would fail. xdist starts another."""
    result = yield
    if cupy := sys.modules.get("cupy"):
        try:
            cupy.cuda.runtime.deviceSynchronize()
        except RuntimeError:
            os._exit(1)
    return result
