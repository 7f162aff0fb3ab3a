import contextlib
import signal
import time

import pytest

from nybble.train.distributed.signals import keeping_interrupts


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


class Finalised:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def swallow():
    with contextlib.suppress(BaseException):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("drop", [Finalised, swallow])
def test_a_ctrl_c_that_is_dropped_is_not_lost(drop):
    with pytest.raises(KeyboardInterrupt), keeping_interrupts():
        drop()
        time.sleep(5)


def test_its_echo_cuts_no_cleanup_short_and_it_is_not_sent_again_once_caught():
    cleaned = []
    with contextlib.suppress(KeyboardInterrupt), keeping_interrupts():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGINT)
            cleaned.append(True)
    time.sleep(0.1)
    assert cleaned and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_programs_own_handler_stays():
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    with keeping_interrupts():
        signal.raise_signal(signal.SIGINT)
    assert heard == [True]
