"""The daemon is killed with SIGKILL, and comes back or does not."""

import contextlib
import time

import psutil
import pytest

from faults.held_run import HeldRun, kill
from support.tools import until

pytestmark = pytest.mark.long

MARGIN = 2


@pytest.fixture
def agent(make_agent):
    return make_agent(margin=MARGIN, max_pause=600).start()


@pytest.fixture
def held_run():
    with contextlib.ExitStack() as stack:
        yield lambda *words: stack.enter_context(contextlib.closing(HeldRun(*words)))


def restart(agent):
    agent.kill()
    agent.start()


def holder_states(agent):
    return [(holder["id"], holder["state"]) for holder in agent.status()["holders"]]


def test_a_command_notices_nothing_of_three_restarts_and_its_slot_grows_no_longer(agent, held_run):
    run = held_run(agent, "--time", "300s", "--note", "attention").until_started()
    for _ in range(3):
        left = agent.status()["holders"][0]["seconds"]
        measured_at = time.monotonic()
        restart(agent)
        until(lambda: holder_states(agent) == [(1, "running")])
        passed = time.monotonic() - measured_at
        assert agent.status()["holders"][0]["seconds"] <= left - passed + 0.01
    assert agent.amperf.calls("resume") == []
    assert run.result() == (7, "")
    (gap,), (pause,) = agent.settled(), agent.amperf.pauses
    assert gap["started"] <= pause["started"] <= pause["ended"] <= gap["ended"] + 0.01
    assert [slot["note"] for slot in gap["slots"]] == ["attention"]


def test_those_who_waited_rejoin_and_share_the_window(agent, held_run):
    holder = held_run(agent).until_started()
    waiting = [agent.spawn("run", "--time", "30s", "--", "echo", "ran") for _ in range(3)]
    until(lambda: len(agent.status()["queue"]) == 3)
    restart(agent)
    until(lambda: len(agent.status()["queue"]) == 3 and holder_states(agent) == [(1, "running")])
    assert holder.result() == (7, "")
    assert [(run.communicate()[0], run.returncode) for run in waiting] == [("ran\n", 0)] * 3
    (gap,) = agent.settled()
    assert (len(gap["slots"]), len(agent.amperf.pauses)) == (4, 1)


def test_a_slot_is_reclaimed_with_its_token_alone_and_nobody_is_granted_meanwhile(make_agent):
    agent = make_agent(margin=20, evict_after=20, max_pause=600).start()
    grant = agent.hold().grant
    restart(agent)
    waiting = agent.acquire(time=5)
    assert waiting.expect("queued")["reason"] == "recovering"
    assert agent.ask("reclaim", id=grant["id"], token="0" * 32)["code"] == "forbidden"
    holder = agent.connect().send("reclaim", id=grant["id"], token=grant["token"])
    assert holder.expect("granted")["seconds"] < grant["seconds"]
    holder.close()
    assert waiting.expect("granted")["id"] > grant["id"]


def test_a_window_that_nobody_reclaims_is_resumed_after_one_margin(agent):
    agent.hold()
    agent.kill()
    killed_at = time.time()
    agent.start()
    back_at = time.time()
    agent.settled()
    (pause,) = agent.amperf.pauses
    assert killed_at + MARGIN <= pause["ended"] <= back_at + MARGIN + 2
    assert agent.metric("slots_total", outcome="lost") == 1


def test_a_holder_that_comes_back_too_late_interrupts_its_command(agent, held_run):
    run = held_run(agent).until_started()
    run.guard.suspend()
    restart(agent)
    agent.settled()
    run.guard.resume()
    run.until_interrupted()
    assert run.result()[0] == 124


def test_the_cooldown_is_remembered(make_agent):
    agent = make_agent(cooldown=60).start()
    agent.hold().close()
    agent.settled()
    restart(agent)
    news = agent.acquire().expect("queued")
    assert news["reason"] == "cooldown" and 0 < news["eta"] < 60
    assert len(agent.amperf.calls("pause")) == 1


def test_the_budget_is_remembered(make_agent):
    agent = make_agent(max_gap_per_hour=30, cooldown=0).start()
    agent.hold().close()
    (gap,) = agent.settled()
    restart(agent)
    assert agent.metric("gap_budget_remaining_seconds") == pytest.approx(30 - gap["seconds"])
    assert agent.acquire(time="max").expect("queued")["reason"] == "budget"


def test_a_resume_that_died_with_the_daemon_is_made_again(agent):
    agent.amperf.fail("resume", "hang")
    agent.hold().close()
    agent.amperf.until_hanging()
    calls = psutil.Process(agent.process.pid).children()
    agent.kill()
    for call in calls:  # as systemd would
        with contextlib.suppress(psutil.NoSuchProcess):
            kill(call)
    assert agent.amperf.paused
    agent.start().settled()
    assert [pause["ended_by"] for pause in agent.amperf.pauses] == ["agent"]


def test_with_the_daemon_dead_for_good_the_client_keeps_its_deadline_and_the_pause_expires(
    make_agent, held_run
):
    agent = make_agent(margin=MARGIN, max_pause=7).start()
    run = held_run(agent).until_started()
    agent.kill()
    run.until_interrupted()
    assert agent.amperf.paused
    assert run.result()[0] == 124
    until(lambda: not agent.amperf.paused)

    (gap,), (pause,) = agent.start().settled(), agent.amperf.pauses
    assert (pause["ended_by"], gap["cause"]) == ("expiry", "agent")
    assert gap["started"] <= pause["started"] <= pause["ended"] <= gap["ended"] + 0.01
    assert agent.metric("monitoring_gap_seconds_total") == pytest.approx(gap["seconds"], abs=0.01)


def test_gap_totals_lose_nothing_and_agree_with_the_record(agent):
    agent.hold().close()
    agent.settled()
    agent.hold()
    before = agent.metric("monitoring_gap_seconds_total", cause="agent")
    restart(agent)
    assert agent.metric("monitoring_gap_seconds_total", cause="agent") > before
    gaps = agent.settled()
    restart(agent)
    assert agent.gaps() == gaps
    total = agent.metric("monitoring_gap_seconds_total")
    assert total == pytest.approx(sum(gap["seconds"] for gap in gaps), abs=0.01)
    assert total >= sum(pause["ended"] - pause["started"] for pause in agent.amperf.pauses)
    assert agent.metric("monitoring_gap_duration_seconds_count") == 2
