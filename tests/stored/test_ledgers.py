"""A ledger of each format opens, whole. The stored files are never edited."""

import contextlib
import random
import signal
import sqlite3
import time
from pathlib import Path

import msgspec
import pytest

from dsw_agent.broker import events, machine
from dsw_agent.broker.state import Request, State
from dsw_agent.daemon.ledger import reading
from dsw_agent.daemon.ledger.writing import Ledger
from dsw_agent.errors import AgentError
from support import nvml

ALL_TIME = 36500 * 86400


def restore(version, folder):
    folder.mkdir(exist_ok=True)
    script = Path(__file__).with_name(f"format{version}") / "ledger.sql"
    with contextlib.closing(sqlite3.connect(folder / "ledger.sqlite3")) as database:
        database.executescript(script.read_text(encoding="utf-8"))
    return folder / "ledger.sqlite3"


def test_format_1_keeps_its_gaps_counters_and_ids(make_agent):
    agent = make_agent(retention="36500d")
    restore(1, agent.state_dir)
    agent.start().settled()
    agent.stop()
    assert agent.start().status()["problems"] == []  # now from the migrated file

    first, outside, killed, *_ = agent.ask("gaps", since=ALL_TIME)["gaps"]
    assert (first["started"], first["seconds"]) == pytest.approx((1798218807.141, 1.077), abs=1e-3)
    slot = {"id": 1, "uid": 0, "user": "training", "program": "ncu", "note": 'naïve, "quoted"'}
    assert (first["slots"], first["gpu_utilization"]) == ([slot | {"gpus": None}], None)
    assert (outside["cause"], outside["slots"]) == ("external", [])
    assert [slot["user"] for slot in killed["slots"]] == ["serving"]
    assert agent.metric("monitoring_gap_seconds_total", cause="external") == 1.607
    assert agent.metric("monitoring_gap_seconds_total", cause="agent") == pytest.approx(
        first["seconds"] + killed["seconds"], abs=0.01
    )
    for outcome in ("completed", "timeout", "lost"):
        assert agent.metric("slots_total", outcome=outcome) == 1
    assert agent.hold().grant["id"] == 4


def test_format_1_is_read_while_it_cannot_be_migrated_and_its_holder_can_return(make_agent):
    agent = make_agent(retention="36500d", margin=20, evict_after=60, max_pause=600)
    with contextlib.closing(sqlite3.connect(restore(1, agent.state_dir))) as lock:
        lock.execute("PRAGMA journal_mode = WAL")
        lock.execute("BEGIN IMMEDIATE")
        answer = agent.start().ask("gaps", since=ALL_TIME)
        assert len(answer["gaps"]) == 3 and "locked" in answer["problem"]
    holder = agent.connect().send("reclaim", id=2, token="9cfd9f07a30a4200c87f91966e9f0568")
    grant = holder.expect("granted")
    assert (grant["margin"], grant["evict_after"]) == (20, 60)
    assert agent.status()["problems"] == []


def test_format_2_keeps_its_holders_gpus_utilisation_and_hold(make_agent):
    agent = make_agent(retention="36500d", margin=20, evict_after=60, max_pause=600)
    restore(2, agent.state_dir)
    status = agent.start().status()
    assert status["problems"] == []
    assert [(holder["user"], holder["gpus"]) for holder in status["holders"]] == [
        ("training", [nvml.uuid(0), nvml.uuid(1)]),
        ("serving", [nvml.uuid(7)]),
    ]
    assert status["monitor"]["hold"]["reason"] == "night benchmark"
    first, killed, *_ = agent.ask("gaps", since=ALL_TIME)["gaps"]
    assert (first["gpu_utilization"], first["slots"][0]["note"]) == (0.8, 'naïve, "quoted"')
    assert [slot["gpus"] for slot in killed["slots"]] == [h["gpus"] for h in status["holders"]]
    assert agent.metric("slots_total", outcome="completed") == 1


def test_format_3_keeps_its_planned_hold_and_how_far_it_was_pruned(make_agent):
    agent = make_agent(retention="36500d")
    restore(3, agent.state_dir)
    assert agent.start().status()["monitor"]["planned_hold"]["reason"] == "release"
    answer = agent.ask("gaps", since=ALL_TIME)
    assert [gap["slots"][0]["user"] for gap in answer["gaps"]] == ["serving"]
    assert 0 < answer["pruned_until"] < answer["gaps"][0]["started"]


@pytest.mark.parametrize("kept", [0, 1])
def test_what_format_2_has_pruned_is_outside_the_record(make_agent, kept):
    agent = make_agent(retention="36500d", margin=20, evict_after=60, max_pause=600)
    with contextlib.closing(sqlite3.connect(restore(2, agent.state_dir))) as database, database:
        *_, (_, last_start) = database.execute("SELECT id, started FROM gaps")
        database.execute("DELETE FROM gaps WHERE id <= ?", (2 - kept,))
    begins_at = last_start if kept else time.time()
    agent.start().stop(signal.SIGKILL)
    answer = agent.start().ask("gaps", since=ALL_TIME)
    assert answer["pruned_until"] == pytest.approx(begins_at, abs=0 if kept else 60)
    assert answer["since"] == min(answer["pruned_until"], answer["until"])


def works_after_damage(folder, data):
    """Do as a daemon does: start, store a step, and answer `gaps`."""
    for path in folder.iterdir():
        path.unlink()
    (folder / "ledger.sqlite3").write_bytes(data)
    with contextlib.closing(Ledger(folder)) as ledger:
        state, now = State(**vars(ledger.checkpoint.memory), need="no_pause"), ledger.clock.now()
        for event in (events.Started(), events.Asked(Request(99, now, wait=0))):
            assert ledger.write(state, machine.step(state, event, now), flush=False), ledger.problem
        gaps = msgspec.json.decode(reading.history(ledger.path, 0, 0)["gaps"])
        assert all(0 < gap["started"] < 1e11 for gap in gaps)


def damaged_copies(data, count=None):
    """Each has one wrong byte: every byte of the header, and a sample of the others in use."""
    chance = random.Random(0)
    used = [offset for offset, byte in enumerate(data) if byte and offset >= 100]
    for offset in [*range(100), *(chance.sample(used, count) if count else used)]:
        wrong = data[offset] ^ chance.choice((0x01, 0x20, 0xFF))
        yield offset, data[:offset] + bytes([wrong]) + data[offset + 1 :]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_one_damaged_byte_never_stops_the_daemon(tmp_path, version):
    data = restore(version, tmp_path).read_bytes()
    for offset, damaged in damaged_copies(data, 60):
        try:
            works_after_damage(tmp_path, damaged)
        except AgentError as error:  # the last two bytes of the format number can look newer
            assert offset in (62, 63) and "from a newer dsw-agent" in str(error)
            assert (tmp_path / "ledger.sqlite3").read_bytes() == damaged


def test_a_changed_digit_in_the_checkpoint_is_damage(tmp_path):
    path = restore(2, tmp_path)
    path.write_bytes(path.read_bytes().replace(b'"last_gap_id":2', b'"last_gap_id":1'))
    with contextlib.closing(Ledger(tmp_path)) as ledger:
        assert "does not match its checksum" in ledger.problems()[0]
