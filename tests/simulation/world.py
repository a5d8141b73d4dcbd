"""The clock and the faults. One world is some faulty hours, and then calm until all is served."""

import heapq
import itertools
import random

from simulation import scenario
from simulation.amperf import Amperf
from simulation.checker import Broken, Checker
from simulation.clients import Client
from simulation.daemon import Daemon

HOURS = 10


class World:
    def __init__(self, seed, trace=None):
        self.seed, self.trace = seed, trace
        self.random = random.Random(seed)
        self.scenario = scenario.draw(self.random)
        self.now = 1000.0
        self.steps = 0
        self.faulty = True
        self.serials = itertools.count()
        self._agenda = []
        self.clients = {}  # as a set with a repeatable order
        self.amperf = Amperf(self)
        self.checker = Checker(self)
        self.daemon = Daemon(self)

    def at(self, instant, action, *arguments):
        heapq.heappush(self._agenda, (instant, next(self.serials), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def chance(self, share):
        """Of something going wrong, or of more work. Neither happens in the calm."""
        return self.faulty and self.random.random() < share

    def a_while(self):
        """On the scale of a call, a margin, a cooldown or a whole pause."""
        return self.random.choice((1, 1, 15, 15, 100, 1000)) * self.random.random()

    def run(self):
        try:
            self._run()
        except Exception as error:
            kind = Broken if isinstance(error, Broken) else RuntimeError
            replay = f"make simulate ARGS='--replay {self.seed}'"
            raise kind(f"{error}\nSeed {self.seed}, at {self.now:.3f} s: {replay}") from error
        return self

    def _run(self):
        scenario, daemon = self.scenario, self.daemon
        daemon.start()
        for per_hour, action in (
            (scenario.clients, self._clients_come),
            (scenario.outsiders, self.amperf.outsider_acts),
            (scenario.crashes, daemon.die),
            (scenario.freezes, daemon.freeze),
            (scenario.shutdowns, daemon.shut_down),
            (scenario.disk_faults, self._disk_fails),
            (scenario.vanishings, self._amperfd_vanishes),
            (scenario.holds, daemon.hold),
            (scenario.plans, daemon.plan_hold),
            (scenario.reloads, daemon.reload),
        ):
            if per_hour:
                self._repeat(per_hour, action)
        self._advance(HOURS * 3600)
        self.faulty = False
        # Under a budget one request can take an hour. Every fault has run its course in two.
        calm_until = self.now + (len(self.clients) + 3) * 4000
        while not self.checker.at_rest() and self.now < calm_until:
            self._advance(300)
        self.checker.finish()

    def _advance(self, seconds):
        agenda, checker, until = self._agenda, self.checker, self.now + seconds
        while agenda[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(agenda)
            if self.now > checker.due_at:
                checker.overdue()
            action(*arguments)
        self.now = until

    def _repeat(self, per_hour, action):
        def happen():
            if self.faulty:
                self._repeat(per_hour, action)
                action()

        self.after(self.random.expovariate(per_hour / 3600), happen)

    def _clients_come(self):
        for _ in range(self.random.choice((1, 1, 1, 2, 4, 8 if self.scenario.naming_gpus else 1))):
            self.after(self.random.random() * 20, Client, self)
        # Faults at random instants would seldom meet a call or a short slot.
        scenario, daemon = self.scenario, self.daemon
        for per_hour, action in (
            (scenario.outsiders, self.amperf.outsider_acts),
            (scenario.crashes, daemon.die),
            (scenario.freezes, daemon.freeze),
            (scenario.disk_faults, self._disk_fails),
            (scenario.holds, daemon.hold),
            (scenario.plans, daemon.plan_hold),
            (scenario.reloads, daemon.reload),
        ):
            if self.chance(per_hour / 10):
                self.after(self.random.random() * 40, action)

    def _disk_fails(self):
        self.daemon.set_writable(False)
        self.after(self.a_while(), self.daemon.set_writable, True)

    def _amperfd_vanishes(self):
        self.amperf.present = False
        self.after(self.a_while(), setattr, self.amperf, "present", True)
