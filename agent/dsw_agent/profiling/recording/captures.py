"""The captures that want a segment now. Those that overlap share one.

A capture lasts until its connection's sending half closes, and then still hears of its report.
"""

import contextlib
import math
import os
import threading
import time
from collections import deque
from pathlib import Path

from dsw_agent import protocol
from dsw_agent.client.connection import Channel, readable
from dsw_agent.profiling.on_demand.request import Asked
from dsw_agent.protocol import Message

_ENDED = "this run's recording has ended."


class Capture:
    def __init__(self, channel: Channel, asked: Asked) -> None:
        self.channel, self.asked = channel, asked
        self.gives_up_at = time.monotonic() + (math.inf if asked.wait is None else asked.wait)

    def send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # a capture that does not read must not end the run
            self.channel.send(message)

    def end(self, last_message: Message) -> None:
        self.send(last_message)
        self.channel.close()


class Captures:
    """`add` and `wake` are for any thread, and the rest for the loop's."""

    def __init__(self) -> None:
        self.are_recorded = False
        self._arrivals: deque[Capture] = deque()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC)
        self._adding = threading.Lock()
        self._closed = False
        self._present: list[Capture] = []
        self._served: list[Capture] = []
        self._news: Message | None = None  # what a late arrival has missed

    @property
    def descriptors(self) -> list[int]:
        return [self._wakeup, *(capture.channel.fileno() for capture in self._present)]

    @property
    def are_waiting(self) -> bool:
        return bool(self._present) and not self.are_recorded

    def add(self, capture: Capture) -> None:
        with self._adding:
            if self._closed:
                capture.end(protocol.error("refused", _ENDED))
            else:
                self._arrivals.append(capture)
        self.wake()

    def wake(self) -> None:
        os.eventfd_write(self._wakeup, 1)

    def refresh(self) -> None:
        if self._wakeup in (left := readable(self.descriptors, 0)):
            os.eventfd_read(self._wakeup)
        while self._arrivals:
            self._present.append(capture := self._arrivals.popleft())
            if self._news:
                capture.send(self._news)
        for capture in [each for each in self._present if each.channel.fileno() in left]:
            self._present.remove(capture)
            if self.are_recorded:
                self._served.append(capture)
            else:
                capture.channel.close()
        if not (self._present or self.are_recorded):
            self._news = None

    def seconds(self) -> float | None:
        """The longest time asked for."""
        return max((each.asked.time or math.inf for each in self._present), default=None)

    def note(self) -> str:
        return next((each.asked.note for each in self._present if each.asked.note), "")

    def tell(self, news: Message) -> None:
        self._news = news
        for capture in list(self._present):
            if capture.channel.has_room():
                capture.send(news)
            else:
                self._drop(capture, "this capture was suspended for too long.", "refused")

    def begin(self, index: int, report: Path) -> None:
        self.are_recorded = True
        self.tell({"event": "recording", "segment": index, "report": str(report)})

    def end(self, reason: str, why: str) -> list[Capture]:
        """Returns everyone who had a part in the segment."""
        if not self.are_recorded:
            return []
        self.tell({"event": "ended", "reason": reason, "why": why})
        served = self._served + self._present
        self._present, self._served, self._news, self.are_recorded = [], [], None, False
        return served

    def expire(self) -> None:
        """End those whose `wait` is over. Call it only while they are kept waiting."""
        now = time.monotonic()
        for capture in [each for each in self._present if now >= each.gives_up_at]:
            self._drop(capture, "no slot was granted in time.", "timeout")

    def refuse(self, why: str, code: str = "refused") -> None:
        while self.are_waiting:
            self._drop(self._present[0], why, code)

    def close(self) -> None:
        with self._adding:
            self._closed = True
        self.refresh()
        self.refuse(_ENDED)

    def _drop(self, capture: Capture, why: str, code: str) -> None:
        self._present.remove(capture)
        capture.end(protocol.error(code, why))
