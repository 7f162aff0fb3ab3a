import pytest

from nybble.train.monitoring.progress import Progress


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def show(peak_tokens_per_s):
    with Progress(0, 100, peak_tokens_per_s) as progress:
        progress.report(5, {"loss": 3.0, "tokens_per_s": 1000})
        progress.advance(10)
        progress.report(10, {"loss": 2.0, "tokens_per_s": 2000, "valid_loss": 2.5})


def test_plain_lines_outside_a_terminal(capsys):
    show(peak_tokens_per_s=4000)
    assert capsys.readouterr().out.splitlines() == [
        "step   5/100  loss 3.0000  1,000 tokens/s  MFU 25.0%",
        "step  10/100  loss 2.0000  2,000 tokens/s  MFU 50.0%  validation loss 2.5000",
    ]


def test_no_mfu_where_the_peak_is_unknown(capsys):
    show(peak_tokens_per_s=None)
    assert "MFU" not in capsys.readouterr().out


def test_a_terminal_gets_a_bar_and_keeps_only_validations(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    show(peak_tokens_per_s=4000)
    output = capsys.readouterr().out
    assert "━" in output
    assert "validation loss 2.5000" in output
    assert "step   5/100" not in output
