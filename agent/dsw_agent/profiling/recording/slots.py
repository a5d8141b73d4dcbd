"""The run's request to the daemon: there is none, or it waits, or it holds a slot."""

import math
import time

from dsw_agent.client.connection import readable
from dsw_agent.client.lease import Lease
from dsw_agent.client.messages import stop_in_words
from dsw_agent.errors import AgentError
from dsw_agent.protocol import Event, Granted, Queued, Request, Stop

# A segment's time counts from when it collects, and a slot's from its grant. With GPU metrics
# the start takes up to 2 s, and busy counters are tried for 5 s. What is not used is given back.
_START_SECONDS = 10


class Slots:
    """A request that fails or is cancelled raises AgentError, and is then gone."""

    def __init__(self, request: Request) -> None:
        self.is_delayed = False  # the request waits for more than the call to pause
        self.asked_at = self.granted_at = self.stopped_at = math.inf
        self._request = request
        self._lease: Lease | None = None

    @property
    def grant(self) -> Granted | None:
        return self._lease.grant if self._lease else None

    @property
    def stop(self) -> Stop | None:
        return self._lease.stop if self._lease else None

    @property
    def is_held(self) -> bool:
        return bool(self.grant and not self.stop)

    @property
    def deadline(self) -> float:
        return (self._lease and self._lease.deadline) or math.inf

    def ask_for(self, seconds: float | None, note: str) -> None:
        """Join the queue, stay in it, or with None leave it."""
        if self.stop or seconds is None:
            self.give_back()
        if seconds is not None and not self._lease:
            length = seconds + _START_SECONDS if seconds < math.inf else None
            request = self._request._replace(time=length, note=note or self._request.note)
            self._lease, self.asked_at = Lease(request), time.monotonic()

    def give_back(self, linger: float = 0) -> None:
        lease, self._lease, self.is_delayed = self._lease, None, False
        self.asked_at = self.granted_at = self.stopped_at = math.inf
        if lease:
            lease.release(linger)
            if (stop := lease.stop) and stop.reason == "cancelled":
                raise AgentError(f"slot {stop.id} is over: {stop_in_words(stop)}.", "cancelled")

    def wait(self, seconds: float, wake_on: list[int]) -> Event | None:
        if not self._lease:
            readable(wake_on, time.monotonic() + seconds)
            return None
        try:
            event = self._lease.next(seconds, wake_on)
        except AgentError:
            self.give_back()
            raise
        if event:
            waits = isinstance(event, Queued) and event.reason not in ("pausing", "detecting")
            self.is_delayed = waits
        if isinstance(event, Granted):
            self.granted_at = time.monotonic()
        elif isinstance(event, Stop):
            self.stopped_at = min(self.stopped_at, time.monotonic())
        return event
