"""The owner's commands, against a real daemon: hold, cancel and reload."""

import datetime
import hashlib
import re
import signal

import pytest

from support.tools import cli, until


def test_a_hold_stops_a_segment_tells_those_who_wait_and_outlasts_a_restart(agent, monkeypatch):
    monkeypatch.setenv("DSW_AGENT_USER", "ada")
    segment = agent.hold(yields=True)
    said = cli("hold", "--for", "8h", "--reason", "night \x1b[2Jbenchmark").stderr
    assert "(8h)" in said and f"slot {segment.grant['id']} (" in said and "told to stop" in said
    stop = segment.expect("stop")
    assert (stop["reason"], stop["by"], stop["hold"]["user"]) == ("hold", "ada", "ada")
    segment.close()
    agent.settled()
    agent.kill()

    waiter = agent.start().acquire()
    queued = waiter.expect("queued")
    assert (queued["reason"], queued["hold"]["reason"]) == ("hold", stop["why"])
    assert queued["eta"] == queued["hold"]["seconds"] == pytest.approx(8 * 3600, abs=120)
    shown = cli("status").stdout + agent.log.read_text()
    assert "ada has set a hold" in shown and "\x1b" not in shown
    assert len(agent.amperf.pauses) == 1

    agent.ask("hold", seconds=60, reason="shorter")
    assert waiter.expect("queued")["hold"]["reason"] == "shorter"
    assert "ended the hold" in cli("hold", "--end").stderr
    waiter.expect("granted")
    assert agent.status()["monitor"]["hold"] is None


def test_a_hold_lets_another_slot_finish_unless_it_says_now(agent):
    holder = agent.hold()
    assert "Add --now to stop it" in cli("hold", "--for", "1h").stderr
    assert agent.status()["holders"][0]["state"] == "running"
    assert "replaces the hold" in cli("hold", "--for", "1h", "--now").stderr
    assert holder.expect("stop")["reason"] == "hold"


def test_a_planned_hold_outlasts_a_restart_and_lets_only_what_fits_go_first(make_agent):
    agent = make_agent(max_pause=600).start()
    start = datetime.datetime.now() + datetime.timedelta(seconds=300)
    said = cli("hold", "--from", f"{start:%H:%M:%S}", "--for", "1h", "--reason", "release").stderr
    assert "no slot will be granted from" in said and "(1h)" in said
    agent.kill()
    agent.start()
    assert agent.metric("planned_hold_starts_in_seconds") == pytest.approx(270, abs=30)
    assert agent.metric("planned_hold_duration_seconds") == 3600
    assert agent.metric("hold_remaining_seconds") == 0

    long = agent.spawn("run", "--time", "400s", "--", "true")
    assert "has planned a hold of 1h from" in long.stderr.readline()
    assert "does not fit before a planned hold" in long.stderr.readline()
    assert "would fit now, without waiting for the hold" in long.stderr.readline()
    assert agent.metric("queue_oldest_wait_seconds") == 0  # so no alert calls the queue stuck
    assert re.search(r'(?s)Planned .*"release".*wait for its end: 1', cli("status").stdout)
    agent.hold(time=30).close()
    (pause,) = agent.amperf.pauses
    assert pause["started"] + pause["seconds"] < start.timestamp()

    assert "is still planned" in cli("hold", "--for", "1m").stderr
    assert cli("hold", "--end").stderr.count("ended the hold") == 2
    assert long.wait(60) == 0


def test_a_slot_from_before_the_plan_is_stopped_in_time_and_the_hold_begins(make_agent):
    agent = make_agent(max_pause=600).start()
    holder = agent.hold()
    assert agent.ask("hold", seconds=60, starts_in=500)["holders"][0]["seconds"] <= 488
    answer = agent.ask("hold", seconds=3600, starts_in=3, reason="soon")
    assert answer["previous"]["starts_in"] > 400
    assert holder.expect("stop")["hold"]["reason"] == "soon"
    holder.close()
    monitor = until(lambda: (now := agent.status()["monitor"])["hold"] and now)
    assert "planned_hold" not in monitor and monitor["hold"]["reason"] == "soon"


@pytest.mark.parametrize(("until_", "length"), [("06:00", "8h"), ("22:00", "1d")])
def test_until_counts_from_the_start_of_a_planned_hold(agent, monkeypatch, until_, length):
    monkeypatch.setenv("TZ", "UTC")
    assert f"({length})" in cli("hold", "--from", "22:00", "--until", until_).stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--until", "8h"], "--until: '8h' is not a time"),
        (["--from", "", "--for", "1h"], "--from: '' is not a time"),
        (["--until", "2020-01-01T06:00Z"], "has passed"),
        (["--from", "2099-01-02", "--until", "2099-01-01"], "has passed by 2099-01-02"),
        (["--until", "9999-01-01"], "100 years"),
        (["--from", "02:00", "--end"], "not with --end"),
        (["--from", "02:00", "--for", "1h", "--now"], "needs no --now"),
    ],
)
def test_a_hold_that_makes_no_sense_is_refused(flags, words):
    refused = cli("hold", *flags)
    assert refused.returncode == 2 and words in refused.stderr


def test_cancelling_a_user_ends_all_that_is_theirs_and_grants_them_nothing_more(make_agent):
    agent = make_agent(max_pause=600).start()
    agent.hold(linger=500, user="bob").send("release").expect("released")
    holder, waiters = agent.hold(user="bob"), []
    for user in ("bob", "bob", "bobby"):
        waiters.append(agent.acquire(time=5, user=user))
        waiters[-1].expect("queued")
    typo = cli("cancel", "--user", "bop")
    assert typo.returncode == 1 and "bob, bobby" in typo.stderr
    assert cli("cancel", "--user", "bob", "--reason", "on leave").returncode == 0
    assert holder.expect("stop")["why"] == "on leave"
    assert [waiter.expect("error")["code"] for waiter in waiters[:2]] == ["cancelled"] * 2
    assert agent.status()["lingering"] is None
    holder.close()
    waiters[2].expect("granted")


def test_the_cancelled_hear_who_and_why_and_a_lingering_window_can_be_cancelled(make_agent):
    agent = make_agent(max_pause=600).start()
    lingerer = agent.hold(linger=36000, user="bob")
    lingerer.send("release").expect("released")
    holder, waiter = agent.hold(), agent.acquire(time=5)
    agent.ask("cancel", id=waiter.expect("queued")["id"], user="ada", reason="wrong job")
    error = waiter.expect("error")
    assert (error["code"], error["by"], error["why"]) == ("cancelled", "ada", "wrong job")
    assert cli("cancel", holder.grant["id"], "--reason", "too long").returncode == 0
    assert holder.expect("stop")["why"] == "too long"
    holder.send("release").expect("released")

    assert agent.status()["lingering"]["id"] == 1 and agent.amperf.paused
    assert ["1", "lingering", "bob"] in [
        row.split()[:3] for row in cli("status").stdout.split("\n")
    ]
    assert "no longer stays open" in cli("cancel", 1).stderr
    agent.settled()
    assert agent.ask("cancel", id=1)["code"] == "unknown_id"


def test_a_reload_keeps_the_holder_and_the_queue_and_names_what_needs_a_restart(make_agent):
    agent = make_agent(max_pause=600).start()
    holder, waiters = agent.hold(), []
    for _ in range(2):
        waiters.append(agent.acquire(time=5))
        waiters[-1].expect("queued")
    agent.edit_config(max_time=20, margin=1, state_dir="elsewhere")
    on_disk = hashlib.sha256(agent.config.read_bytes()).hexdigest()
    assert agent.status()["config"]["sha256"] != on_disk
    said = cli("reload").stderr
    assert "Changed: slots.margin, slots.max_time." in said and "old state_dir until" in said

    status = agent.status()
    assert (status["config"]["sha256"], status["config"]["needs_restart"]) == (
        on_disk,
        ["state_dir"],
    )
    assert [waiter["id"] for waiter in status["queue"]] == [2, 3]
    assert status["holders"][0]["seconds"] > 20
    assert agent.acquire(time=21).expect("error")["code"] == "too_long"
    holder.close()
    assert waiters[0].expect("granted")["margin"] == 1
    assert len(agent.amperf.pauses) == 1


def test_sighup_reloads_and_a_wrong_config_is_reported_and_not_used(agent):
    agent.hold()
    agent.edit_config(max_time="soon")
    refused = cli("reload")
    assert refused.returncode == 1 and "slots.max_time: 'soon' is not a duration" in refused.stderr
    agent.process.send_signal(signal.SIGHUP)
    until(lambda: agent.log.read_text().count("Keeping the old config") == 2)

    agent.edit_config(max_time=9, pause="never", poll=0.2)
    polls = len(agent.amperf.calls("status"))
    agent.process.send_signal(signal.SIGHUP)
    until(lambda: agent.status()["limits"]["max_time"] == 9)
    status = agent.status()
    assert (status["holders"][0]["state"], status["pause_required"]) == ("running", False)
    until(lambda: len(agent.amperf.calls("status")) >= polls + 5)  # 75 s at the old rate
