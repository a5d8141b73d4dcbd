"""Writes the ledger. What cannot be written now is kept, and goes in with the next write."""

import contextlib
import dataclasses
import logging
import sqlite3
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from dsw_agent.broker import effects
from dsw_agent.broker.state import Memory
from dsw_agent.daemon.clock import Clock
from dsw_agent.daemon.ledger import loading, statements
from dsw_agent.daemon.ledger.files import Files
from dsw_agent.daemon.ledger.schema import Checkpoint, Mean
from dsw_agent.errors import AgentError

_log = logging.getLogger(__name__)

# Past this, slots that caused no gap are only counted, so that a bad disk cannot fill the memory.
_MAX_UNWRITTEN_STATEMENTS = 10_000
_PRUNE_BATCH_ROWS = 2000
_NOTICE_SECONDS = 24 * 3600


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._files = Files(folder)
        self.path = self._files.path
        self.problem: str | None = None  # why it cannot be written now
        self._notice, self._notice_until = "", 0.0
        self._unwritten: list[statements.Statement] = []
        self._damage: str | None = None  # found, and not yet set aside
        try:
            found = loading.load(self.path)
        except loading.DamagedError as error:
            found, self._damage = error.checkpoint, f"was damaged ({error})"
        self._files.remember()
        self.checkpoint = found or Checkpoint(created=time.time())
        self.clock = Clock(self.checkpoint.anchor)
        self._stored_anchor = self.checkpoint.anchor  # it differs with each write
        self._stored_memory = msgspec.json.encode(self.checkpoint.memory)
        self._is_behind = True

    def write(self, memory: Memory, happened: list[effects.Effect], flush: bool) -> bool:
        """One transaction, which outlasts the process; with `flush`, a power cut too."""
        for effect in happened:
            self._queue(effect)
        fields = {field.name: getattr(memory, field.name) for field in dataclasses.fields(Memory)}
        self.checkpoint.memory = Memory(**fields)
        encoded = msgspec.json.encode(self.checkpoint.memory)
        try:
            self._replace_if_lost()
            if self._is_behind or self._unwritten or encoded != self._stored_memory:
                self._commit(flush)
        except (sqlite3.Error, OSError, AgentError) as error:
            cause = str(error).partition("\n")[0].removesuffix(".")
            if not self.problem:
                _log.error("Refusing new pauses: cannot write the ledger %s: %s.", self.path, cause)
            self.problem, self._is_behind = f"cannot write the ledger {self.path}: {cause}", True
            return False
        if self.problem:
            _log.info("The ledger can be written again, and is up to date.")
        self.problem, self._stored_memory = None, encoded
        return True

    def refresh(self) -> None:
        """Make the file up to date before it is read, unless writing is known to fail."""
        if not self.problem:
            self.write(self.checkpoint.memory, [], flush=False)

    def problems(self) -> list[str]:
        """What `status` should tell the owner."""
        self.refresh()
        notice = self._notice if time.monotonic() < self._notice_until else None
        return [problem for problem in (self.problem, notice) if problem]

    def add_gpu_utilization(self, ratio: float) -> None:
        """Count one sample into the open gap's mean. It is stored with the next write."""
        self.checkpoint.gpu_utilization = self.checkpoint.gpu_utilization.plus(ratio)
        self._is_behind = True

    def prune(self, before: float) -> bool:
        """Delete one batch of old rows, and say if there may be more."""
        old_gaps = f"SELECT id FROM gaps WHERE ended < ? ORDER BY ended LIMIT {_PRUNE_BATCH_ROWS}"
        old_slots = f"""
            SELECT id FROM slots WHERE asked < ?1 AND ended < ?1
            AND NOT EXISTS (SELECT 1 FROM gap_slots WHERE slot = id) LIMIT {_PRUNE_BATCH_ROWS}
        """
        try:
            self._replace_if_lost()
            self._note_pruned(before)
            with self._transaction(flush=False) as database:
                database.execute(f"DELETE FROM gap_slots WHERE gap IN ({old_gaps})", (before,))
                gaps = database.execute(f"DELETE FROM gaps WHERE id IN ({old_gaps})", (before,))
                slots = database.execute(f"DELETE FROM slots WHERE id IN ({old_slots})", (before,))
        except (sqlite3.Error, OSError, AgentError) as error:
            _log.warning("Keeping old records for now: %s.", error)
            return False
        return _PRUNE_BATCH_ROWS in (gaps.rowcount, slots.rowcount)

    def close(self) -> None:
        self._files.close()

    def _note_pruned(self, before: float) -> None:
        """On disk before the rows go, or their time could later count as monitored."""
        with self._transaction(flush=False) as database:
            query = "SELECT max(ended) FROM gaps WHERE ended < ?"
            (last_end,) = database.execute(query, (before,)).fetchone()
        if last_end is not None:
            self.checkpoint.pruned_until = max(self.checkpoint.pruned_until, last_end)
            self._commit(flush=False)

    def _queue(self, effect: effects.Effect) -> None:
        has_room = len(self._unwritten) < _MAX_UNWRITTEN_STATEMENTS
        if has_room or not isinstance(effect, effects.Grant | effects.RequestEnded):
            self._unwritten += statements.for_effect(effect, self.clock)
        if isinstance(effect, effects.GapEnded):
            mean, self.checkpoint.gpu_utilization = self.checkpoint.gpu_utilization, Mean()
            self._unwritten.append(statements.for_utilization(effect.gap, mean))

    def _commit(self, flush: bool) -> None:
        checkpoint = self.checkpoint
        checkpoint.anchor = self.clock.anchor()
        encoded = msgspec.json.encode(checkpoint)
        with self._transaction(flush) as database:
            row = (encoded.decode(), zlib.crc32(encoded))
            database.execute("INSERT OR REPLACE INTO checkpoint VALUES (1, ?, ?)", row)
            for statement in self._unwritten:
                database.execute(*statement)
            if gap := checkpoint.memory.gap:
                database.execute(*statements.for_utilization(gap, checkpoint.gpu_utilization))
        self._unwritten, self._stored_anchor, self._is_behind = [], checkpoint.anchor, False

    @contextlib.contextmanager
    def _transaction(self, flush: bool) -> Iterator[sqlite3.Connection]:
        try:
            database = self._files.connect()
            database.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
            with database:
                yield database
        except (sqlite3.Error, OSError) as error:
            if loading.is_damage(error):
                self._damage = f"was damaged ({error})"
            self._files.disconnect()  # the next write opens it again, in case its rights are fixed
            raise
        finally:
            self._files.remember()

    def _replace_if_lost(self) -> None:
        """Start a new ledger from memory, unless the files still hold our last write."""
        if not (self._damage or self._files.changed()):
            return
        deleted = self._files.any_deleted_or_emptied()
        self._files.disconnect()
        self._files.restore_folder()
        if loss := self._damage or self._loss():
            aside = self._files.set_aside()
            self._start_from_memory()
            kept = f". The old file is now {aside}" if aside else ""
            self._tell(f"a new ledger was started at {_now()}, because the old one {loss}{kept}")
        elif deleted:
            self._tell(
                f"a file of the ledger was found deleted or emptied at {_now()}. "
                "It was written again, and no record was lost"
            )
        self._files.remember()
        self._damage, self._is_behind = None, True

    def _loss(self) -> str | None:
        try:
            found = loading.load(self.path)
        except loading.DamagedError as error:
            return f"was damaged ({error})"
        is_whole = (found.anchor if found else None) == self._stored_anchor
        return None if is_whole else "was deleted, emptied or replaced"

    def _start_from_memory(self) -> None:
        """Put the rows of what was open at the last write before those that are unwritten."""
        memory = msgspec.json.decode(self._stored_memory, type=Memory)
        holders, gap = list(memory.holders.values()), memory.gap
        happened: list[effects.Effect] = [effects.Grant(holder) for holder in holders]
        if gap:
            served = [holder.request for holder in holders if holder.in_window]
            served += [memory.window.opened_for] if memory.window else []
            happened.append(effects.GapBegan(gap))
            if gap.cause != "external":
                happened += [effects.GapServed(gap, request) for request in served]
        for effect in reversed(happened):
            self._unwritten[:0] = statements.for_effect(effect, self.clock)
        self.checkpoint.created = self.clock.wall(gap.started_at) if gap else time.time()
        self._stored_anchor = None

    def _tell(self, notice: str) -> None:
        _log.error("%s.", notice[0].upper() + notice[1:])
        self._notice, self._notice_until = notice, time.monotonic() + _NOTICE_SECONDS


def _now() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S")
