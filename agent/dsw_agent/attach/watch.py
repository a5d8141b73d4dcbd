"""Follows the job with NVML and py-spy, and cuts what they see into pieces."""

import time
from collections import deque
from collections.abc import Callable

from dsw_agent.attach import pieces
from dsw_agent.attach.job import Job
from dsw_agent.attach.stacks import Stacks, Stopped
from dsw_agent.attach.utilization import Utilization

TICK_SECONDS = 0.25

# The first pieces are short, so that `report` soon has something to show.
_PIECE_SECONDS = (5, 45)
_FINISH_SECONDS = 10  # for a py-spy to write its trace
_FOLLOW_SECONDS = 1


class Watch:
    def __init__(
        self,
        job: Job,
        stacks: Stacks | None,
        utilization: Utilization | None,
        keep: Callable[[pieces.Piece], None],
    ) -> None:
        self._job, self._stacks, self._utilization, self._keep = job, stacks, utilization, keep
        self._began = self._cut_at = self._followed_at = time.monotonic()
        self._started = time.time()
        self._members = {member.pid: member for member in job.members}
        self._finishing: deque[tuple[float, pieces.Piece, Stopped | None]] = deque()

    def tick(self, dense: bool) -> None:
        """`dense` asks for many stacks, as while GPU metrics are taken."""
        now, stacks = time.monotonic(), self._stacks
        shortest, longest = _PIECE_SECONDS
        is_due = now - self._cut_at >= min(longest, max(shortest, self._cut_at - self._began))
        if is_due or (stacks and stacks.needs_new_rates(dense)):
            self._cut()
            self._job.refresh()
        elif now - self._followed_at >= _FOLLOW_SECONDS:
            self._followed_at = now
            self._job.follow()
        self._members |= {member.pid: member for member in self._job.members}
        if stacks:
            stacks.poll(dense)
        self._keep_finished()

    def close(self) -> None:
        """Keep the last piece, and leave no process behind."""
        self._cut()
        if self._utilization:
            self._utilization.close()
        while self._finishing:
            time.sleep(0.02)
            self._keep_finished()

    def _cut(self) -> None:
        members = list(self._members.values())
        piece = pieces.Piece(started=self._started, ended=time.time(), processes=members)
        self._started, self._cut_at, self._members = piece.ended, time.monotonic(), {}
        if self._utilization:
            self._utilization.move_into(piece)
        stopped = self._stacks.stop() if self._stacks else None
        self._finishing.append((self._cut_at, piece, stopped))

    def _keep_finished(self) -> None:
        while self._finishing:
            cut_at, piece, stopped = self._finishing[0]
            if self._stacks and stopped:
                if not stopped.is_ready and time.monotonic() < cut_at + _FINISH_SECONDS:
                    return
                self._stacks.reduce(stopped, piece)
            self._finishing.popleft()
            self._keep(piece)
