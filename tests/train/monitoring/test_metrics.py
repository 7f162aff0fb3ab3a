import errno
import json
import math
import struct
import threading
from unittest import mock

import pytest
from tensorboardX.proto.event_pb2 import Event

from nybble.train.errors import UserError
from nybble.train.monitoring.dashboards import TensorBoard
from nybble.train.monitoring.metrics import MetricsLog, read_rows


def log_steps(path, start, steps, events=None, **values):
    dashboards = [TensorBoard(events)] if events else []
    log = MetricsLog(path, start, dashboards)
    for step in steps:
        log.write(step, {"loss": 1 / step} | values)
    log.close()
    for dashboard in dashboards:
        dashboard.close(failed=False)


def rows(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_non_finite_values_are_valid_json(tmp_path):
    log_steps(tmp_path / "m", 0, [1], loss=math.nan, grad_norm=math.inf, lr=0.5)
    assert rows(tmp_path / "m") == [{"step": 1, "loss": None, "grad_norm": None, "lr": 0.5}]


@pytest.mark.parametrize("torn", ["", '{"step": 5, "lo', '{"step": 5, "loss": 0.2}', "\0\0\0"])
def test_resuming_leaves_each_step_once(tmp_path, torn):
    path = tmp_path / "m"
    log_steps(path, 0, [1, 2, 3, 4])
    path.write_text(path.read_text() + torn)
    log_steps(path, 2, [3, 4, 5])
    assert rows(path) == [{"step": step, "loss": 1 / step} for step in range(1, 6)]


def test_a_damaged_row_does_not_stop_a_resume_and_is_named_when_read(tmp_path):
    path = tmp_path / "m"
    path.write_text('notes\n{"step": 1}\n\0\0\n{"step": 2}\n{"st\n')
    log_steps(path, 1, [2])
    assert path.read_text() == 'notes\n{"step": 1}\n{"step": 2, "loss": 0.5}\n'
    with pytest.raises(UserError, match="line 1"):
        read_rows(path.read_bytes(), path)


def test_a_slow_disk_holds_up_nothing_but_a_checkpoint(tmp_path):
    disk = threading.Event()
    log = MetricsLog(tmp_path / "m", 0, [mock.Mock(write=lambda *_: disk.wait(10))])
    for step in (1, 2, 3):
        log.write(step, {})
    assert (tmp_path / "m").read_text().count("step") <= 1
    threading.Timer(0.05, disk.set).start()
    log.sync()
    assert rows(tmp_path / "m") == [{"step": 1}, {"step": 2}, {"step": 3}]


@pytest.mark.parametrize("call", [MetricsLog.sync, MetricsLog.close, lambda log: log.rewind(0)])
def test_a_failed_row_is_the_last_and_its_error_is_raised(tmp_path, call):
    disk = threading.Event()

    def write(*_):
        disk.wait(10)
        raise OSError(errno.ENOSPC, "No space")

    log = MetricsLog(tmp_path / "m", 0, [mock.Mock(write=write)])
    log.write(1, {})
    log.write(2, {})
    disk.set()
    with pytest.raises(OSError, match="No space"):
        call(log)
    with pytest.raises(OSError, match="No space"):
        log.close()
    assert rows(tmp_path / "m") == [{"step": 1}]


def test_tensorboard_gets_the_rows_and_forgets_repeated_steps(tmp_path):
    log_steps(tmp_path / "m", 3, [4], events=tmp_path / "a:b")
    events = []
    for path in (tmp_path / "a:b").iterdir():
        records = path.read_bytes()
        while records:  # Each is a length, a checksum, the event and another checksum.
            (length,) = struct.unpack_from("<Q", records)
            events.append(Event.FromString(records[12 : 12 + length]))
            records = records[16 + length :]
    scalars = [(event.step, value.tag, value.simple_value) for event in events for value in event.summary.value]
    assert scalars == [(4, "loss", 0.25)]
    assert [event.step for event in events if event.HasField("session_log")] == [4]
