"""A pytest plug-in whose output still counts and names failures if the run is killed.

It also shuffles the tests, so that a run that is cut short has met every kind.
"""

import random
from typing import Any

import pytest

_started = _total = 0
_is_worker = False


def _say(text: str) -> None:
    if not _is_worker:
        print(f"\n{text}", flush=True)


def pytest_configure(config: Any) -> None:
    global _is_worker
    _is_worker = hasattr(config, "workerinput")


def pytest_collection_modifyitems(items: list[Any]) -> None:
    random.Random(0).shuffle(items)


def pytest_collection_finish(session: Any) -> None:
    global _total
    _total = len(session.items)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids: list[str]) -> None:
    global _total
    _total = len(ids)


def pytest_runtest_logstart(nodeid: str) -> None:
    global _started
    _started += 1
    _say(f"[{_started}/{_total}] {nodeid}")


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed:
        _say(f"FAILED {report.nodeid}\n{report.longreprtext}")
