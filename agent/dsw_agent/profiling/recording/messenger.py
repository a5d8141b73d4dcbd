"""Tells the user: on standard error, and through the command line if that is another process."""

import re
from collections.abc import Callable

from dsw_agent.text import say


class Messenger:
    """`send(event, **fields)` also gets `queued` and `dequeued` until the run has begun."""

    def __init__(self, send: Callable[..., None] = lambda event, **fields: None) -> None:
        self.send = send
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        say(text)
        self.send("say", text=text)

    def say_once(self, text: str) -> None:
        if (gist := re.sub("[0-9]+", "", text)) not in self._said:
            self._said.add(gist)
            self.say(text)
