"""When segments are due, how long they last, and how long a failure delays the next."""

import math
from types import SimpleNamespace

import pytest

from dsw_agent.profiling.recording.ending import Ending
from dsw_agent.profiling.recording.limits import Limits
from dsw_agent.profiling.recording.schedule import Decision, Facts, Schedule

MB = 1_000_000
IN_SLOT = Facts(collecting=True, holds_slot=True, in_slot=True)


@pytest.fixture
def limits(tmp_path, monkeypatch):
    endless = SimpleNamespace(left=lambda: math.inf, free=lambda: math.inf)
    monkeypatch.setattr("dsw_agent.profiling.recording.limits.Space", lambda _: endless)
    folder = SimpleNamespace(space=endless, max_bytes=math.inf, size_bytes=lambda: 0)
    return Limits(folder, tmp_path, write_seconds=1)


def test_a_high_fixed_cost_of_writing_never_shortens_segments(limits):
    for _ in range(5):
        limits.learn(30 * MB, 1 * MB, write_seconds=20)
        assert limits.reason_to_end(1000 * MB) is None


def test_writing_that_is_slow_because_of_the_data_does(limits):
    limits.learn(506 * MB, 10 * MB, write_seconds=13)
    assert limits.reason_to_end(100 * MB) is None
    assert limits.reason_to_end(1000 * MB) is Ending.WRITE_TIME


def test_a_daemon_that_was_away_does_not_lengthen_the_wait_after_a_real_error():
    schedule, waits = Schedule(), []
    for daemon_is_away in [True] * 10 + [False] * 11:
        waits.append((schedule := schedule.failed(0, daemon_is_away)).due_at)
    assert (set(waits[:10]), waits[10::5]) == ({0.5}, [2, 64, 600])
    assert schedule.decide(Facts(), 599) == Decision()


def test_every_counts_from_the_first_segment():
    schedule, starts = Schedule(every=60), []
    for now in range(1000, 1200, 7):
        if schedule.decide(Facts(needs_slot=False), now).start:
            schedule = schedule.started(now, in_slot=False)
            starts.append(now)
    assert starts == [1000, 1063, 1126, 1182]


def test_a_slot_is_asked_for_only_when_a_segment_is_due_and_has_room():
    schedule = Schedule(segment=30, duration=45, delay=10).begun(0)
    assert schedule.decide(Facts(), 9) == schedule.decide(Facts(has_room=False), 10) == Decision()
    assert schedule.decide(Facts(), 10) == Decision(30)
    assert schedule.decide(Facts(holds_slot=True), 12) == Decision(30, start=True)

    schedule = schedule.started(12, in_slot=True)
    assert schedule.decide(IN_SLOT, 41).stop is None
    assert schedule.decide(IN_SLOT, 42) == Decision(15, stop=Ending.DEADLINE)
    assert schedule.final_ending(57, collecting=True) is Ending.DURATION


def test_between_slots_it_collects_without_one_until_one_comes():
    schedule = Schedule(between_slots=True)
    assert not schedule.decide(Facts(), 0).start  # the first slot is waited for
    assert schedule.begun(0).decide(Facts(), 0) == Decision(math.inf, start=True)
    assert schedule.decide(Facts(collecting=True), 1).stop is None
    assert schedule.decide(Facts(collecting=True, holds_slot=True), 1).stop is Ending.SLOT
    assert schedule.decide(IN_SLOT._replace(slot_ending=Ending.HOLD), 1).stop is Ending.HOLD
