import itertools
from types import SimpleNamespace

import pytest
import rotation

NAMES = [f"test_{number}" for number in range(40)]


def order(commit, names=NAMES):
    items = [SimpleNamespace(nodeid=name) for name in names]
    rotation.Rotation(commit, 60).pytest_collection_modifyitems(items)
    return [item.nodeid for item in items]


def test_the_commit_alone_decides_the_order():
    assert order("a") == order("a", NAMES[::-1]) != order("b")


def test_every_test_comes_early_for_some_commit():
    assert {name for commit in range(100) for name in order(commit)[:4]} == set(NAMES)


def test_no_test_starts_once_the_time_is_spent(monkeypatch):
    monkeypatch.setattr(rotation, "time", SimpleNamespace(monotonic=itertools.count(1000, 25).__next__))
    plugin = rotation.Rotation("a", 60)
    plugin.pytest_runtest_setup()
    plugin.pytest_runtest_setup()
    with pytest.raises(pytest.skip.Exception, match="left to other commits"):
        plugin.pytest_runtest_setup()
