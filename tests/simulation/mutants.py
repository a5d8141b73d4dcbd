"""Ways to break the broker, one rule at a time, in memory."""

import contextlib
import importlib
import inspect
from unittest import mock

# What the broken broker does: its module, the text to replace, the new text, and the complaint.
MUTANTS = {
    "grants beside a holder": (
        "turns",
        "free = not taken if request.gpus is None else taken.isdisjoint(request.gpus)",
        "free = request.gpus is None or taken.isdisjoint(request.gpus)",
        "one holder",
    ),
    "gives a holder no time to reclaim": (
        "restart",
        "now + holder.margin_seconds",
        "now",
        "one holder",
    ),
    "evicts inside the reclaim margin": (
        "slots",
        "evicted_at and holder.reclaim_by is None",
        "evicted_at",
        "one holder",
    ),
    "evicts after a margin": (
        "slots",
        "now >= holder.evicted_at",
        "holder.overran",
        "one holder: evicted too soon",
    ),
    "never evicts": (
        "slots",
        "now >= holder.evicted_at",
        "False",
        "stops: a holder was not evicted",
    ),
    "lets newcomers overtake": (
        "queue",
        "    state.queue[request.id] = request\n",
        "    state.queue[request.id] = request\n    state.queue.move_to_end(request.id, False)\n",
        "order",
    ),
    "misses a deadline": (
        "slots",
        "(holder.stop_at, _share",
        "(None, _share",
        "stops: a holder was not told",
    ),
    "ignores the fair share": (
        "slots",
        "if holder.request.yields else",
        "if False else",
        "stops: a holder was not told",
    ),
    "cuts a segment that nobody waits behind": (
        "slots",
        " and turns.keeps_someone_waiting(state, holder, now)",
        "",
        "stops: told to stop for fair_share",
    ),
    "keeps a request that can never fit": (
        "queue",
        "if request.time <= most",
        "if True",
        "answers: a request that can never fit",
    ),
    "ignores wait": ("queue", "if now >= give_up_at", "if False", "answers: kept waiting"),
    "grants what does not fit": (
        "turns",
        "time or full / 2",
        "time or full / 4",
        "length: granted, but it does not fit",
    ),
    "uses the last margin of a window": (
        "turns",
        "window.ends_at - rules.margin_seconds",
        "window.ends_at",
        "paused first: the pause will expire",
    ),
    "grants before the pause is confirmed": (
        "turns",
        "state.rules, state.open_window",
        "state.rules, state.window",
        "paused first",
    ),
    "takes a failed pause for a good one": (
        "answers",
        'if answer.result == "ok":',
        'if answer.result in ("ok", "failed"):',
        "paused first",
    ),
    "restarts the window's clock at a retry": (
        "answers",
        "window.retried = True",
        "window.retried, window.opened_at = True, now",
        "paused first: the pause will expire",
    ),
    "never shares a window": (
        "turns",
        "now < fits_until(rules, window, request)",
        "False",
        "sharing",
    ),
    "pauses above the limit": (
        "gaps",
        "longest_pause_seconds + 1",
        "longest_pause_seconds + 2",
        "limits: a pause of the wrong length",
    ),
    "counts the cooldown from the start of the resume": (
        "answers",
        "windows.start_cooldown(state, now)  # even",
        "windows.start_cooldown(state, now - 0.1)  # even",
        "limits: a pause",
    ),
    "forgets the cooldown at a restart": (
        "restart",
        "    if not window:\n",
        "    state.cooldown_until = 0\n    if not window:\n",
        "limits: a pause",
    ),
    "knows of no cooldown after an expiry": (
        "windows",
        "state.cooldown_until = max(",
        "state.cooldown_until = 0 if state.window and at == state.window.expires_by else max(",
        "limits: a pause",
    ),
    "ignores a cooldown refusal": (
        "answers",
        "max(answer.retry_after_seconds, state.rules.retry_seconds)",
        "state.rules.retry_seconds",
        "limits: a pause inside a known cooldown",
    ),
    "waits two cooldowns": (
        "windows",
        "at + state.rules.cooldown_seconds",
        "at + 2 * state.rules.cooldown_seconds",
        "answers: the first in line waits for nothing",
    ),
    "extends a window at a restart": (
        "restart",
        "        return\n",
        '        return\n    window.opened_at += 30 * (window.phase == "open")\n',
        "paused first: the pause will expire",
    ),
    "keeps an idle window open": (
        "windows",
        "if now < window.linger_until else",
        "if True else",
        "monitoring comes back",
    ),
    "keeps the window for an overrun": (
        "windows",
        "any(not holder.overran for holder in holders)",
        "holders",
        "monitoring comes back",
    ),
    "resumes under a holder that is stopping": (
        "windows",
        "not holder.overran for",
        "not holder.told_at for",
        "sharing: resumed under a holder",
    ),
    "lingers to the end of the window": (
        "slots",
        "math.inf), useful_until)",
        "math.inf), math.inf)",
        "monitoring comes back",
    ),
    "waits for ever for a holder to reclaim": (
        "restart",
        "and now >= holder.reclaim_by",
        "and False",
        "monitoring comes back",
    ),
    "does not retry a resume": (
        "answers",
        "state.retry_at = now + delay",
        "state.retry_at = now + 600",
        "monitoring comes back",
    ),
    "resumes before the dead daemon's pause has landed": (
        "windows",
        '(state.reading == "paused" or now >= window.began_by)',
        "True",
        "record",
    ),
    "forgets a pause that timed out": (
        "answers",
        "        if state.external:\n",
        '        if state.external or answer.result == "timeout":\n',
        "record: a pause is not on record",
    ),
    "ignores a status that changed across a failed pause": (
        "answers",
        'if state.reading not in ("collecting", window.reading_before)',
        "if False",
        "record",
    ),
    "gives up after one failed try": (
        "answers",
        "state.failed_tries >= MAX_TRIES",
        "True",
        "answers: dismissed for amperf_failed",
    ),
    "pauses without asking for the status": (
        "windows",
        'yield call(state, "status", now)  # its',
        "yield from pause(state, now)  # its",
        "others: a pause without asking",
    ),
    "ends someone else's pause": (
        "answers",
        'answer.result == "paused" and window.retried',
        'answer.result == "paused"',
        "record: a gap of cause agent",
    ),
    "resumes after its pause has expired": (
        "windows",
        "window.resumed_at is None and now >= window.expires_by",
        "False",
        "others: a resume",
    ),
    "does not tell the holder that someone has resumed": (
        "answers",
        'yield from slots.stop(holder, "resumed"',
        '(holder, "resumed"',
        "others: someone has resumed",
    ),
    "does not record someone else's pause": (
        "windows",
        'yield from gaps.begin(state, "external", now)',
        "pass",
        "record: someone else's pause",
    ),
    "does not record an overrun": (
        "slots",
        'yield from gaps.begin(state, "overrun", now)',
        "return",
        "record: an overrun",
    ),
    "starts a gap when the pause is confirmed": (
        "windows",
        '"agent", window.opened_at',
        '"agent", window.confirmed_at or window.opened_at',
        "record: a pause is not on record",
    ),
    "ends a gap on a resume that failed": (
        "answers",
        'if answer.result in ("ok", "not_paused")',
        "if True",
        "record",
    ),
    "believes a resume that the status has contradicted": (
        "answers",
        'window.disputed |= reading == "paused"',
        "pass",
        "record: a pause is not on record",
    ),
    "does not name those who shared a window": (
        "slots",
        "if window and state.gap:",
        "if False:",
        "record: a gap does not name its holder",
    ),
    "counts a dead daemon's time as a gap": (
        "gaps",
        "min(now, window.expires_by, window.back_at or math.inf)",
        "now",
        "record: a gap is longer",
    ),
    "lets a counter fall": (
        "gaps",
        "window.opened_at if window else math.inf",
        "math.inf",
        "counters: gap time fell",
    ),
    "ignores the budget": ("gaps", "if ended_at - started_at > room", "if False", "budget"),
    "budgets for the request and not for the pause": (
        "windows",
        "gaps.affordable_pause_seconds(state, now)",
        "state.rules.longest_pause_seconds",
        "budget",
    ),
    "forgets the budget at a restart": (
        "restart",
        "    if not window:\n",
        "    state.recent_gaps = state.recent_gaps[-1:]\n    if not window:\n",
        "budget",
    ),
    "budgets for its own gaps only": (
        "gaps",
        "state.recent_gaps = [*recent, (gap.started_at, gap.started_at + seconds)]",
        "state.recent_gaps = [*recent, (now - seconds * (gap.cause == 'agent'), now)]",
        "budget",
    ),
    # Slots per GPU.
    "grants a GPU that is held": (
        "turns",
        "else taken.isdisjoint(request.gpus)",
        "else True",
        "one holder",
    ),
    "looks only at a request's first GPU": (
        "turns",
        "taken.update(request.gpus)",
        "taken.add(request.gpus[0])",
        "one holder",
    ),
    "lets a request take the GPU that an earlier one waits for": (
        "turns",
        "        taken.update(",
        "        if free or request.id in state.holders:\n            taken.update(",
        "order: took an earlier request's GPU",
    ),
    "lets requests pass one that waits for all GPUs": (
        "turns",
        "if request.gpus is None:\n",
        "if request.gpus is None and taken:\n            continue\n"
        "        if request.gpus is None:\n",
        "order: took an earlier request's GPU",
    ),
    "lets requests pass one that waits for a new window": (
        "turns",
        "itertools.takewhile(",
        "filter(",
        "order: passed a request",
    ),
    "makes everyone wait behind a request whose GPU is held": (
        "turns",
        "        if request.gpus is None:\n",
        "        if request.gpus is None or not free:\n",
        "sharing: a request's turn has come",
    ),
    "counts the call's time against all but the first": (
        "turns",
        " or needed_seconds(rules, request) <= whole",
        "",
        "sharing: a request's turn has come",
    ),
    "cuts a segment for someone on other GPUs": (
        "turns",
        "share_a_gpu(holder.request, request)",
        "True",
        "stops: told to stop for fair_share",
    ),
    "keeps a segment while someone waits for a new window": (
        "turns",
        'state.need == "pause" and not fits',
        "False and not fits",
        "stops: a holder was not told",
    ),
    "does not wake when a waiting request no longer fits": (
        "slots",
        "and any(segments)",
        "and False",
        "stops: a holder was not told",
    ),
    "resumes under the others when one holder overruns": (
        "windows",
        "any(not holder.overran for holder in holders)",
        "holders and not state.overrunning",
        "sharing: resumed under a holder",
    ),
    "resumes under the others when one holder is lost": (
        "restart",
        "(window := state.open_window) and not state.holders_in_window",
        "window := state.open_window",
        "sharing: resumed under a holder",
    ),
    "grants while a holder may come back": ("turns", " or state.recovering", "", "restart"),
    "tells one holder only that someone has resumed": (
        "answers",
        "in state.holders_in_window:",
        "in state.holders_in_window[:1]:",
        "others: someone has resumed",
    ),
    "does not name a second overrun": (
        "slots",
        'state.gap.cause == "overrun" and holder.in_window',
        "False",
        "record: an overrun",
    ),
    "counts a window as held once for each holder": (
        "gaps",
        "gap.started_at, gap.counted_until)",
        "gap.started_at)",
        "counters: idle time",
    ),
    # The owner's controls.
    "grants during a hold": ("turns", "state.hold or ", "", "hold: granted"),
    "pauses during a hold": ("windows", " or state.hold or ", " or ", "hold: a pause"),
    "forgets a hold at a restart": (
        "restart",
        "    if not window:\n",
        "    state.hold = None\n    if not window:\n",
        "hold",
    ),
    "does not wake at the end of a hold": (
        "machine",
        "state.hold.until if state.hold else None",
        "None",
        "answers: the first in line waits",
    ),
    "lingers during a hold": (
        "windows",
        "    if state.hold:\n",
        "    if False:\n",
        "monitoring comes back",
    ),
    "stops every slot for a hold": (
        "controls",
        "stops_all or holder.request.yields",
        "True",
        "stops: told to stop for hold",
    ),
    "lets a segment continue in a hold": (
        "controls",
        " or holder.request.yields",
        "",
        "stops: a holder was not told",
    ),
    "ignores --now": ("controls", "if stops_all or ", "if ", "stops: a holder was not told"),
    "pauses into a planned hold": (
        "windows",
        "planned.clear_by(state) - now))",
        "math.inf))",
        "planned hold: a pause",
    ),
    "leaves no time for a call before a planned hold": (
        "planned",
        "if paused else 0",
        "if False else 0",
        "planned hold",
    ),
    "retries a pause into a planned hold": (
        "answers",
        "if now + window.seconds > planned.clear_by(state)",
        "if False",
        "planned hold: a pause",
    ),
    "grants what does not fit before a planned hold": (
        "queue",
        "turns.line(state, now)",
        "state.queue.values()",
        "planned hold: granted",
    ),
    "lets a request that misses a planned hold block the rest": (
        "turns",
        "next(line(state, now), None)",
        "next((r for r in line(state, now) if r.id == min(state.queue)), None)",
        "answers: the first in line waits",
    ),
    "lets a slot run into a planned hold": (
        "slots",
        "now >= makes_way_at(state, holder)",
        "False",
        "stops: a holder was not told",
    ),
    "lingers into a planned hold": (
        "windows",
        "if now >= planned.clear_by(state)",
        "if False",
        "monitoring comes back",
    ),
    "forgets a planned hold at a restart": (
        "restart",
        "    if not window:\n",
        "    state.planned_hold = None\n    if not window:\n",
        "planned hold",
    ),
    "lets a planned hold shorten one that has begun": (
        "controls",
        "state.hold.until if state.hold else 0",
        "0",
        "hold",
    ),
    "does not say who cancelled": (
        "controls",
        'it was cancelled {order}", order)',
        'it was cancelled {order}")',
        "stops: told to stop for cancelled",
    ),
    "drops the cancel of a slot that is stopping": (
        "slots",
        'reason != "cancelled" or holder.told_why == "cancelled"',
        "True",
        "stops: a holder was not told of its cancel",
    ),
    "lingers after a cancel": (
        "controls",
        "state.window.linger_until = 0",
        "pass",
        "monitoring comes back",
    ),
    "grants more than max_time": (
        "slots",
        "request.time, rules.max_time_seconds)",
        "request.time,)",
        "length: the wrong deadline",
    ),
    "lingers longer than max_time": (
        "slots",
        "min(seconds, rules.max_time_seconds or math.inf)",
        "seconds",
        "monitoring comes back",
    ),
    "ignores a reload": ("controls", "state.rules = rules", "pass", "length"),
    "keeps a request that no longer fits after a reload": (
        "controls",
        "yield from queue.refuse_the_hopeless(state)",
        "yield from ()",
        "answers: a request that can never fit",
    ),
    "forgets the cooldown at a reload": (
        "controls",
        "state.rules = rules",
        "state.rules, state.cooldown_until = rules, 0",
        "limits: a pause",
    ),
    "gives a holder the evict_after of a new config": (
        "controls",
        "    state.rules = rules\n",
        "    state.rules = rules\n    for h in state.holders.values():\n"
        "        h.evict_after_seconds = rules.evict_after_seconds\n",
        "one holder: evicted too soon",
    ),
}


@contextlib.contextmanager
def broken(mutant):
    name, old, new, _ = MUTANTS[mutant]
    module = importlib.import_module(f"dsw_agent.broker.{name}")
    source = inspect.getsource(module)
    assert source.count(old) == 1, "the broker has changed, so this mutant must follow"
    with mock.patch.dict(vars(module)):
        exec(source.replace(old, new), vars(module))
        yield
