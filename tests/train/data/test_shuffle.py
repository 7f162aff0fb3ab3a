import numpy as np
import pytest

from nybble.train.data.batching import shuffled_index


def order(length, epoch=0, key="key"):
    return [shuffled_index(epoch * length + index, length, key) for index in range(length)]


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 15, 16, 17, 1000, 65_537])
def test_an_epoch_is_a_permutation(length):
    assert sorted(order(length, epoch=3)) == list(range(length))


def test_orders_are_unrelated():
    first = order(2000)
    orders = [range(2000), first, np.roll(first, 1), order(2000, epoch=1), order(2000, key="other")]
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.08


def test_order_never_changes():
    # Saved runs resume by position alone, so another order would silently repeat some rows and skip others.
    assert order(10, epoch=1) == [8, 4, 2, 9, 5, 3, 1, 7, 0, 6]
