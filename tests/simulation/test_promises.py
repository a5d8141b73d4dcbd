"""A quick fixed set of worlds. `make simulate` runs many more."""

import ast
import collections
import dataclasses
from pathlib import Path

import pytest

from simulation.checker import Broken
from simulation.scenario import Scenario
from simulation.world import World

# A world in which these never came up would prove little.
SITUATIONS = (
    "slots in a shared window",
    "slots reclaimed",
    "slots not reclaimed",
    "pauses cut short by the budget",
    "pauses hidden from the agent",
    "daemon deaths with an unwritable ledger",
    "freezes",
    "slots beside other holders",
    "slots ahead of an earlier request",
    "slots reclaimed beside others",
    "evictions beside other holders",
    "slots cut by max_time",
    "holds",
    "holds ended early",
    "planned holds begun",
    "holds planned during a hold",
    "pauses cut short by a planned hold",
    "slots cut by a planned hold",
    "slots ahead of one that misses a planned hold",
    "reloads with a slot held",
    "lingers cancelled",
    "cancels of a slot that was stopping",
    *(f"gaps of cause {cause}" for cause in ("agent", "external", "overrun")),
    *(
        f"stops for {why}"
        for why in ("deadline", "fair_share", "cancelled", "hold", "resumed", "shutdown")
    ),
    *(f"answers to pause: {said}" for said in ("ok", "cooldown", "already", "failed", "timeout")),
    *(f"answers to resume: {said}" for said in ("ok", "idle", "failed", "timeout")),
    *(
        f"dismissals for {code}"
        for code in ("timeout", "too_long", "evicted", "ledger", "amperf_failed", "no_amperf")
    ),
)


# In the last two, the daemon is frozen as a planned hold begins, and just after a restart.
@pytest.mark.parametrize("seed", [*range(10), 3408, 5392])
def test_no_promise_is_broken(seed):
    assert World(seed).run().checker.seen


@pytest.mark.long
def test_no_promise_is_broken_in_worlds_that_meet_every_kind_of_trouble():
    seen, scenarios = collections.Counter(), []
    for seed in range(300):
        world = World(seed).run()
        seen += world.checker.seen
        scenarios.append(world.scenario)
    assert [situation for situation in SITUATIONS if not seen[situation]] == []
    fixed = [
        field.name
        for field in dataclasses.fields(Scenario)
        if len({getattr(scenario, field.name) for scenario in scenarios}) == 1
    ]
    assert fixed == ["cooldown"]


def test_a_seed_gives_the_same_world_each_time():
    def trace(seed):
        lines = []
        World(seed, trace=lambda *parts: lines.append(parts)).run()
        return lines

    assert trace(3) == trace(3) != trace(4)


def test_a_failing_run_says_how_to_replay_its_seed(monkeypatch):
    monkeypatch.setattr("dsw_agent.broker.machine.wake_at", lambda *_: None)
    with pytest.raises(Broken, match=r"Seed 3, at .*make simulate ARGS='--replay 3'"):
        World(3).run()


def test_the_checker_and_the_truth_import_nothing_of_the_product():
    folder = Path(__file__).parent
    paths = [*folder.glob("checker/*.py"), folder / "amperf.py", folder / "clients.py"]
    imported = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    foreign = {name for name in imported if not name.startswith("simulation.checker.")}
    assert foreign <= {"collections", "copy", "dataclasses", "math", "typing"}
    assert foreign
