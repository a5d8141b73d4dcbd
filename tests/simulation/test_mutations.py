"""The checker can fail: each rule is broken once, and must be caught by name."""

import pytest

from simulation.checker import Broken
from simulation.checker.slots import Slots
from simulation.mutants import MUTANTS, broken
from simulation.world import World

pytestmark = pytest.mark.long

# Few worlds show these faults. Starting at one that does only saves time.
FIRST_SEEDS = {
    "ends a gap on a resume that failed": 16,
    "ends someone else's pause": 24,
    "lets a counter fall": 24,
    "lets a request that misses a planned hold block the rest": 24,
    "resumes under the others when one holder is lost": 25,
    "tells one holder only that someone has resumed": 30,
    "does not wake when a waiting request no longer fits": 42,
    "ignores a cooldown refusal": 51,
    "gives a holder the evict_after of a new config": 57,
    "gives a holder no time to reclaim": 59,
    "retries a pause into a planned hold": 181,
    "resumes before the dead daemon's pause has landed": 248,
    "does not name a second overrun": 3542,
}


def is_caught(complaint, first_seed=0):
    """One broken rule can break several promises, and a world stops at the first."""
    for seed in range(first_seed, first_seed + 1000):
        try:
            World(seed).run()
        except Broken as error:
            if str(error).startswith(complaint):
                return True
    return False


@pytest.mark.parametrize("mutant", MUTANTS)
def test_the_checker_catches_a_broker_that(mutant):
    with broken(mutant):
        assert is_caught(MUTANTS[mutant][-1], FIRST_SEEDS.get(mutant, 0))


def test_starvation_is_caught_without_the_check_of_the_order(monkeypatch):
    monkeypatch.setattr(Slots, "_require_its_turn", lambda *_: None)
    monkeypatch.setattr(Slots, "estimated", lambda *_: None)
    with broken("lets newcomers overtake"):
        assert is_caught("starvation")
