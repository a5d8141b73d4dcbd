"""Hold, cancel, max_time and reload."""

import pytest

from broker.bench import Bench
from dsw_agent.broker import events
from dsw_agent.broker.state import Order, Rules

OWNER = Order("root", 0, "benchmark")


@pytest.mark.parametrize("need", ["pause", "no_pause"])
def test_a_hold_grants_nothing_until_it_ends_even_across_a_restart(need):
    bench = Bench(need=need)
    bench.send(events.Held(1000, OWNER))
    bench.restart(at=400)
    waiting = bench.ask()
    assert [(e.reason, e.eta_seconds) for e in bench.estimates()] == [("hold", 600)]
    bench.until(1001)
    assert bench.grants[waiting][0] == 1000
    assert bench.times("pause") == [1000] * (need == "pause")


@pytest.mark.parametrize("stops_all", [False, True])
def test_a_hold_stops_segments_at_once_and_other_slots_only_on_request(stops_all):
    bench = Bench()
    segment, run = bench.ask(gpus=("0",), yields=True), bench.ask(gpus=("1",), linger=300)
    bench.send(events.Held(1000, OWNER, stops_all))
    assert bench.stops == dict.fromkeys([segment, run][: 1 + stops_all], (0, "hold"))
    bench.leave(segment, at=2)
    bench.leave(run, at=5)
    assert bench.times("resume") == [5]


def test_a_hold_that_begins_during_the_call_to_pause_undoes_it():
    bench = Bench()
    bench.script("pause", None)
    bench.ask()
    bench.send(events.Held(1000, OWNER))
    bench.answer("ok")
    assert (bench.grants, bench.times("resume")) == ({}, [0])


def test_a_request_that_gives_up_in_a_hold_is_told_of_it():
    bench = Bench()
    bench.send(events.Held(1000, OWNER))
    bench.ask(wait=0)
    assert bench.last_message.endswith("because of a hold by root (uid 0): 'benchmark'.")


def test_before_a_planned_hold_what_fits_passes_what_does_not_and_the_pause_is_cut():
    bench = Bench()
    bench.send(events.HoldPlanned(300, 1000, OWNER))
    bench.restart(at=100)
    long = bench.ask(time=180)  # 200 s are left, less a margin and a call
    (estimate,) = bench.estimates()
    assert (estimate.reason, estimate.eta_seconds, estimate.fits_seconds) == ("hold", 1200, 179)
    short, segment = bench.ask(time=179, gpus=("0",)), bench.ask(yields=True, gpus=("1",))
    assert bench.grants == {short: (100, 279), segment: (100, 280)}
    bench.leave(short, at=279)
    bench.leave(segment, at=281)
    bench.until(1301)
    assert bench.calls[:3] == [(100, "pause", 190), (281, "resume", 0), (1300, "pause", 600)]
    assert bench.grants[long] == (1300, 1480)


@pytest.mark.parametrize(("need", "stop_at"), [("pause", 280), ("no_pause", 290)])
def test_a_slot_from_before_the_plan_is_stopped_in_time(need, stop_at):
    bench = Bench(need=need)
    holder = bench.ask(linger=500)
    bench.send(events.HoldPlanned(300, 1000, OWNER))
    bench.leave(holder, at=stop_at + 1)
    bench.until(400)
    assert bench.stops == {holder: (stop_at, "hold")}
    assert bench.times("resume") == [290] * (need == "pause")


def test_a_request_that_the_cooldown_makes_too_late_is_told_of_the_planned_hold():
    bench = Bench()
    bench.leave(bench.ask(), at=1)
    bench.send(events.HoldPlanned(99, 1000, OWNER))
    bench.ask(time=30, wait=200)
    assert [(e.reason, e.eta_seconds) for e in bench.estimates()] == [("hold", 1099)]


@pytest.mark.parametrize(("first", "free_at"), [(50, 50), (150, 200), (500, 500)])
def test_a_plan_replaces_a_plan_and_never_shortens_a_hold(first, free_at):
    bench = Bench(need="no_pause")
    bench.send(events.Held(first, OWNER))
    bench.send(events.HoldPlanned(10, 9000, OWNER))
    bench.send(events.HoldPlanned(100, 100, OWNER))
    waiting = bench.ask(time=5)
    bench.until(1000)
    assert bench.grants[waiting][0] == free_at


@pytest.mark.parametrize("cancelled", [1, 2])
def test_a_lingering_window_is_cancelled_by_who_lingers_or_by_its_last_slot(cancelled):
    bench = Bench()
    bench.leave(bench.ask(linger=36000), at=1)
    bench.leave(bench.ask(), at=2)
    bench.until(20)
    bench.send(events.Cancelled(cancelled, OWNER))
    assert bench.times("resume") == [20]


def test_a_slot_that_is_stopping_still_hears_of_a_cancel_and_gains_no_time():
    bench = Bench()
    holder = bench.ask(time=30)
    bench.until(35)
    bench.send(events.Cancelled(holder, OWNER))
    bench.until(50)
    assert (bench.stops[holder], bench.times("resume")) == ((35, "cancelled"), [40])


@pytest.mark.parametrize("need", ["pause", "no_pause"])
@pytest.mark.parametrize(
    "asks", [{}, {"time": "max"}, {"time": 100}, {"time": 900, "yields": True}]
)
def test_max_time_cuts_a_slot_that_can_be_cut(need, asks):
    bench = Bench(need=need, max_time_seconds=100)
    assert bench.grants[bench.ask(**asks)] == (0, 100)


@pytest.mark.parametrize("need", ["pause", "no_pause", "undecided"])
def test_max_time_refuses_a_longer_time_and_is_named(need):
    bench = Bench(need=need, max_time_seconds=100)
    request = bench.ask(time=900)
    assert bench.dismissals[request] == (0, "too_long")
    assert bench.last_message == "15m is longer than slots.max_time allows (1m40s)."


def test_max_time_cuts_a_linger_and_what_a_request_needs_of_the_window():
    bench = Bench(max_time_seconds=100)
    bench.leave(bench.ask(linger=36000), at=50)
    bench.until(120)
    whole = bench.ask(time="max", linger=36000)
    bench.leave(whole, at=130)
    bench.until(600)
    assert (bench.grants[whole], bench.times("resume")) == ((120, 220), [230])


def test_a_reload_keeps_a_holders_terms_and_applies_the_new_ones_to_the_queue():
    bench = Bench()
    holder, too_long, waiting = bench.ask(time=100), bench.ask(time=200), bench.ask()
    new = Rules(margin_seconds=1, evict_after_seconds=1, max_time_seconds=50)
    bench.send(events.Reloaded(new))
    bench.until(161)
    assert bench.dismissals == {too_long: (0, "too_long"), holder: (160, "evicted")}
    assert (bench.grants[waiting], bench.times("pause")) == ((160, 210), [0])
