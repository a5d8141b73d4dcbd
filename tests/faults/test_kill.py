"""Each process is killed, and frozen, at each stage of a slot. Monitoring must come back."""

import contextlib
import time

import psutil
import pytest

from faults.held_run import HeldRun, freeze, kill, thaw
from support.tools import gone, until

pytestmark = pytest.mark.long

MARGIN = 2
BOUND = MARGIN + 2

# "pause" and "paused" hold the call before and after it takes effect. In "release" the command has
# been interrupted and is saving. In "resume" the run waits behind the last holder's resume.
BEFORE_THE_GRANT = ("queue", "pause", "paused", "resume")
WITH_A_COMMAND = ("grant", "release")


class Scene:
    """A run that is held at one stage until `go_on`."""

    def __init__(self, agent, stage, options):
        self.agent, self.stage, self.earlier = agent, stage, None
        amperf = agent.amperf
        if stage in ("queue", "resume"):
            self.earlier = agent.hold()
        if stage == "resume":
            amperf.fail("resume", "hang")
            self.earlier.close()
            amperf.until_hanging()
        elif stage in ("pause", "paused"):
            amperf.fail("pause", "hang" if stage == "pause" else "hang_after")
        self.run = HeldRun(agent, *options)
        if stage in WITH_A_COMMAND:
            self.run.until_started()
        else:
            until(lambda: agent.status()["queue"])
        if stage in ("pause", "paused"):
            amperf.until_hanging()
        elif stage == "release":
            self.cancel()
            self.run.until_interrupted()

    def cancel(self):
        self.agent.ask("cancel", id=self.agent.status()["holders"][0]["id"])

    def go_on(self):
        """Let every party finish. Returns the instant from which nothing was held back."""
        self.run.let_finish()
        self.agent.amperf.let_go()
        if self.earlier:
            self.earlier.close()
        if self.stage == "pause":
            until(lambda: self.agent.amperf.pauses)
        return time.time()

    def until_command_ends(self):
        until(lambda: not self.run.command or gone(self.run.command))
        return time.time()

    def check(self, free_at, earlier_free_at=None):
        """`free_at` is when the last holder had ended and a daemon was there to see it."""
        amperf = self.agent.amperf
        until(lambda: not amperf.paused)
        *earlier, last = amperf.pauses
        print(f"monitoring was back after {last['ended'] - free_at:.2f} s")
        assert last["ended"] <= free_at + BOUND
        assert all(pause["ended"] <= (earlier_free_at or free_at) + BOUND for pause in earlier)

    def check_record(self):
        """Whatever happened, the next client is served and every pause is on record."""
        agent, amperf = self.agent, self.agent.amperf
        until(lambda: gone(self.run.guard))
        peer = agent.hold()
        assert amperf.paused
        peer.close()
        gaps = agent.settled()
        for pause in amperf.pauses:
            assert pause["ended_by"] == "agent"
            assert any(
                gap["cause"] == "agent"
                and gap["started"] - 0.01 <= pause["started"]
                and pause["ended"] <= gap["ended"] + 0.01
                for gap in gaps
            )
        assert amperf.breaches == []


@pytest.fixture
def scene(make_agent):
    # Nothing here may end by expiry or by a call's timeout.
    agent = make_agent(margin=MARGIN, max_pause=600, call_timeout=60, cooldown=0.2, evict_after=60)
    with contextlib.ExitStack() as stack:

        def reach(stage, *options):
            scene = Scene(agent.start(), stage, options)
            stack.callback(scene.run.close)
            return scene

        yield reach


def exit_code_if_unharmed(stage):
    return 124 if stage == "release" else 7


@pytest.mark.parametrize("stage", BEFORE_THE_GRANT + WITH_A_COMMAND)
def test_a_killed_daemon_is_restarted_and_the_run_is_unharmed(scene, stage):
    scene = scene(stage)
    agent = scene.agent
    agent.kill()
    if stage in ("release", "resume"):  # these finish with no daemon there
        scene.go_on()
        until(lambda: gone(scene.run.guard) or not agent.amperf.paused)
    agent.start()
    back_at = scene.go_on()
    assert scene.run.result()[0] == exit_code_if_unharmed(stage)
    scene.check(time.time(), back_at)
    scene.check_record()


@pytest.mark.parametrize("stage", BEFORE_THE_GRANT + WITH_A_COMMAND)
def test_a_frozen_daemon_catches_up_and_the_run_is_unharmed(scene, stage):
    scene = scene(stage)
    daemon = psutil.Process(scene.agent.process.pid)
    freeze(daemon)
    scene.go_on()
    if stage in WITH_A_COMMAND:
        scene.run.result()  # it does not wait for the daemon
    thaw(daemon)
    back_at = time.time()
    assert scene.run.result()[0] == exit_code_if_unharmed(stage)
    scene.check(time.time(), back_at)
    scene.check_record()


@pytest.mark.parametrize("victim", ["client", "guard"])
@pytest.mark.parametrize("stage", BEFORE_THE_GRANT)
def test_a_run_killed_before_its_grant_leaves_the_queue_and_starts_nothing(scene, stage, victim):
    scene = scene(stage)
    kill(getattr(scene.run, victim))
    until(lambda: not scene.agent.status()["queue"])
    scene.check(scene.go_on())
    assert scene.run.result() == (-9 if victim == "client" else 125, "")
    scene.check_record()


@pytest.mark.parametrize("victim", ["client", "guard"])
@pytest.mark.parametrize("stage", BEFORE_THE_GRANT)
def test_a_run_frozen_before_its_grant_loses_the_slot_and_starts_nothing(scene, stage, victim):
    scene = scene(stage, "--time", "0.1s")
    freeze(victim := getattr(scene.run, victim))
    free_at = scene.go_on()
    until(lambda: not scene.agent.status()["queue"])
    scene.check(time.time() + 0.1, free_at)
    thaw(victim)
    assert scene.run.result() == (124, "")
    scene.check_record()


@pytest.mark.parametrize("victim", ["client", "guard"])
@pytest.mark.parametrize("stage", WITH_A_COMMAND)
def test_when_one_half_of_a_run_is_killed_the_other_ends_the_command(scene, stage, victim):
    scene = scene(stage)
    kill(getattr(scene.run, victim))
    if stage == "grant":
        scene.run.until_interrupted()
    scene.go_on()
    scene.check(scene.until_command_ends())
    assert scene.run.result()[0] == (-9 if victim == "client" else 124)
    scene.check_record()


@pytest.mark.parametrize("victim", ["client", "guard"])
@pytest.mark.parametrize("stage", WITH_A_COMMAND)
def test_when_one_half_of_a_run_is_frozen_the_other_sees_the_command_end(scene, stage, victim):
    scene = scene(stage)
    freeze(victim := getattr(scene.run, victim))
    scene.go_on()
    scene.check(scene.until_command_ends())
    thaw(victim)
    assert scene.run.result()[0] == exit_code_if_unharmed(stage)
    scene.check_record()


@pytest.mark.parametrize("victim", ["client", "guard"])
def test_when_one_half_of_a_run_is_frozen_the_other_keeps_the_deadline(scene, victim):
    scene = scene("grant", "--time", "3s")
    freeze(victim := getattr(scene.run, victim))
    scene.run.until_interrupted()
    scene.go_on()
    scene.check(scene.until_command_ends())
    thaw(victim)
    assert scene.run.result()[0] == 124
    scene.check_record()


@pytest.mark.parametrize("stage", WITH_A_COMMAND)
def test_a_killed_command_frees_its_slot(scene, stage):
    scene = scene(stage)
    kill(scene.run.command)
    scene.check(time.time())
    assert scene.run.result()[0] == (137 if stage == "grant" else 124)
    scene.check_record()


@pytest.mark.parametrize("stage", WITH_A_COMMAND)
def test_a_frozen_command_is_woken_to_end_when_its_slot_is_over(scene, stage):
    scene = scene(stage)
    scene.run.command.suspend()
    scene.go_on()
    if stage == "grant":
        scene.cancel()
    scene.check(scene.until_command_ends())
    assert scene.run.result()[0] == 124
    scene.check_record()


def test_monitoring_comes_back_when_both_halves_of_a_run_are_killed_at_once(scene):
    scene = scene("grant")
    freeze(scene.run.client)
    kill(scene.run.guard)
    kill(scene.run.client)
    scene.check(time.time())
    scene.check_record()
