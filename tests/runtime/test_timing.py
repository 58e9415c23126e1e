"""Races, against a clock that only the runners move."""

import pytest

from secateur.runtime import timing


@pytest.fixture
def runner(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])

    def make(seconds):
        def call():
            now[0] += seconds(now[0])

        return call

    return make


def test_a_slow_spell_does_not_move_the_ratio(runner):
    calls = [runner(lambda now, own=own: own * (3 if 0.5 < now < 2 else 1)) for own in (0.03, 0.02)]
    assert timing.ratio(*timing.race(calls, 3)) == pytest.approx(1.5)


@pytest.mark.parametrize(("each", "rounds"), [(1e-6, timing.MOST_ROUNDS), (0.125, 9), (10, timing.ROUNDS)])
def test_a_race_is_bounded_by_rounds_and_by_time(runner, each, rounds):
    assert timing.race([runner(lambda _: each)], 1) == [pytest.approx([each] * rounds)]
