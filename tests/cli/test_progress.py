import sys

import pytest

from secateur.cli import progress


@pytest.fixture
def play(monkeypatch, capsys):
    """The lines that come of these calls, each with its time."""

    def play(calls):
        monkeypatch.setattr(progress, "monotonic", lambda: 0.0)
        with progress.progress_bar() as callback:
            for seconds, fraction, step in calls:
                monkeypatch.setattr(progress, "monotonic", lambda now=seconds: now)
                callback(fraction, step)
        return capsys.readouterr().err.splitlines()

    return play


def test_a_log_has_every_layer_but_few_of_the_steps_that_only_count(play):
    layers = [(0, 0, f"refitting layer{n}.conv") for n in range(5)]
    lines = play(
        [*layers, *((n / 10, n / 600, f"finetuning, step {n}, loss {1e-4 / (n + 1):.3g}") for n in range(600))]
    )
    assert len(lines) == 5 + 6 and lines[0] == "  0% refitting layer0.conv"
    assert lines[8].startswith(" 50% finetuning, step 300") and lines[8].endswith("(about 30 s left)")


def test_the_time_left_forgets_the_jump_of_a_job_that_resumed(play):
    lines = play([(5, 0.5, "resuming"), *((5 + 10 * n, 0.5 + n / 100, f"refitting n{n}") for n in range(1, 3))])
    assert lines[-1].endswith("(about 8 min left)")


@pytest.mark.parametrize("terminal", [False, True])
def test_the_forecast_is_always_printed(play, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    lines = play([(0, 0, "expect 5 min and [2 GB]"), (0, 0, "expect 6 min and [2 GB]"), (1, 0.5, "refitting")])
    assert all(any(f"expect {n} min and [2 GB]" in line for line in lines) for n in (5, 6))
