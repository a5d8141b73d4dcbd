"""The ledger, on good disks and bad."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from support.tools import cli, missing_tool, until


def ledger(agent):
    return agent.state_dir / "ledger.sqlite3"


def database(agent):
    return contextlib.closing(sqlite3.connect(ledger(agent), isolation_level=None))


def one_gap(agent):
    agent.hold(note="first").close()
    agent.settled()


@contextlib.contextmanager
def locked(agent):
    with database(agent) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def full(agent):
    filler = Path(f"/proc/{agent.process.pid}/root{agent.state_dir}/filler")
    with pytest.raises(OSError, match="No space"), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    yield
    filler.unlink()


@pytest.mark.parametrize("trouble", [locked, full])
def test_a_ledger_that_cannot_be_written_refuses_pauses_still_resumes_and_loses_nothing(
    make_agent, trouble
):
    agent, prefix = make_agent(), ()
    if trouble is full:
        if os.geteuid():
            missing_tool("mounting a small disk needs root")
        agent.state_dir.mkdir()
        mount = f'mount -t tmpfs -o size=2m tmpfs {agent.state_dir} && exec "$@"'
        prefix = ("unshare", "--mount", "sh", "-c", mount, "sh")
    holder = agent.start(prefix).hold()
    with trouble(agent):
        holder.close()
        until(lambda: not agent.amperf.paused)
        result = cli("run", "--", "true")
        assert result.returncode == 125 and "cannot write the ledger" in result.stderr
        assert len(agent.amperf.calls("pause")) == 1
        assert agent.metric("ledger_writable") == 0
        assert "may be missing" in cli("gaps").stderr
    one_gap(agent)
    assert agent.metric("ledger_writable") == 1
    lengths = [gap["ended"] - gap["started"] for gap in agent.gaps()]
    assert len(lengths) == 2
    assert agent.metric("monitoring_gap_seconds_total") == pytest.approx(sum(lengths), abs=0.01)


def test_a_daemon_starts_on_a_ledger_that_it_cannot_write_and_resumes(agent):
    holder = agent.hold()
    agent.kill()
    holder.close()
    with locked(agent):
        agent.start()
        until(lambda: not agent.amperf.paused)
    assert agent.amperf.pauses[0]["ended_by"] == "agent"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"not a database at all" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:8192] + b"\xff" * (len(data) - 8192),
        lambda data: data.replace(b'"memory"', b'"memory '),
    ],
)
@pytest.mark.long
def test_a_damaged_ledger_is_set_aside_whole(agent, spoil):
    one_gap(agent)
    agent.stop()
    damaged = spoil(ledger(agent).read_bytes())
    ledger(agent).write_bytes(damaged)
    one_gap(agent.start())
    assert [path.read_bytes() for path in agent.state_dir.glob("*.damaged-*")] == [damaged]
    assert len(agent.gaps()) == 1 and "was damaged" in agent.log.read_text()
    assert "a new ledger was started" in agent.status()["problems"][0]


def test_damage_to_a_note_does_not_make_the_daemon_forget_its_pause(agent):
    one_gap(agent)
    holder = agent.hold()
    agent.kill()
    holder.close()
    with database(agent) as connection:
        connection.execute("UPDATE slots SET note = CAST(x'ff' AS TEXT) WHERE id = 1")
    (gap,) = agent.start().settled()
    assert [slot["id"] for slot in gap["slots"]] == [2]
    assert agent.amperf.pauses[1]["ended_by"] == "agent"


def empty(*paths):
    for path in paths:
        os.truncate(path, 0)


@pytest.mark.parametrize(
    ("lose", "gaps_kept"),
    [
        pytest.param(lambda path: shutil.rmtree(path.parent), 0, id="folder deleted"),
        pytest.param(lambda path: path.unlink(), 0, id="ledger deleted"),
        pytest.param(lambda path: os.unlink(f"{path}-wal"), 1, id="log deleted"),
        pytest.param(lambda path: empty(path), 1, id="ledger emptied"),
        pytest.param(lambda path: empty(f"{path}-wal"), 0, id="log emptied"),
        pytest.param(lambda path: empty(*path.parent.iterdir()), 0, id="all emptied"),
    ],
)
@pytest.mark.long
def test_files_lost_under_the_daemon_are_noticed_before_the_next_pause(agent, lose, gaps_kept):
    """While the daemon's log still holds every page, nothing is lost."""
    one_gap(agent)
    lose(ledger(agent))
    holder = agent.hold(note="second")
    assert "ledger" in agent.status()["problems"][0]
    agent.kill()
    holder.close()
    notes = [gap["slots"][0]["note"] for gap in agent.start().settled()]
    assert notes == ["first"] * gaps_kept + ["second"]
    assert [pause["ended_by"] for pause in agent.amperf.pauses] == ["agent", "agent"]
    assert agent.metric("monitoring_gap_duration_seconds_count") == 2


def test_a_folder_deleted_in_a_gap_is_locked_again_and_keeps_that_gap(agent, make_agent):
    holder = agent.hold(note="open")
    shutil.rmtree(agent.state_dir)
    assert "a new ledger was started" in cli("status").stdout
    holder.close()
    (gap,) = agent.settled()
    assert gap["slots"][0]["note"] == "open"
    second = make_agent(state_dir=str(agent.state_dir))
    assert "another daemon is using" in cli("serve", "--config", second.config).stderr


def test_a_ledger_from_a_newer_version_is_refused_untouched(agent):
    agent.stop()
    with database(agent) as connection:
        connection.execute("PRAGMA user_version = 4")
    before = {path: path.read_bytes() for path in agent.state_dir.iterdir()}
    result = cli("serve", "--config", agent.config)
    assert result.returncode == 1 and "format 4, from a newer dsw-agent" in result.stderr
    assert {path: path.read_bytes() for path in agent.state_dir.iterdir()} == before


def test_retention_deletes_old_rows_and_lowers_no_counter(agent):
    one_gap(agent)
    one_gap(agent)
    counters = (
        "monitoring_gap_seconds_total",
        "monitoring_gap_duration_seconds_count",
        "slots_total",
    )
    before = [agent.metric(name) for name in counters]
    agent.stop()
    with database(agent) as connection:
        connection.execute("UPDATE gaps SET started = 1, ended = 2 WHERE id = 1")
        connection.execute("UPDATE slots SET asked = 1, ended = 2")
    agent.start()
    with database(agent) as connection:
        until(lambda: connection.execute("SELECT id FROM gaps").fetchall() == [(2,)])
        # The second slot is old too, but a gap that is kept still names it.
        assert connection.execute("SELECT id FROM slots").fetchall() == [(2,)]
    assert [agent.metric(name) for name in counters] == before
    assert agent.hold().grant["id"] == 3
