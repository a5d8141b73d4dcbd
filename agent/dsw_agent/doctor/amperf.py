"""Checks of AMPerf, and of whether slots need it paused."""

import asyncio
import os
import shlex
from collections.abc import Iterator

from dsw_agent.daemon.detection import decide
from dsw_agent.doctor.finding import Check, Finding
from dsw_agent.doctor.instance import Instance
from dsw_agent.host import trust
from dsw_agent.host.amperf import Amperf

_PAUSE, _AMPERF = Check("pause"), Check("amperf")


def check(instance: Instance) -> Iterator[Finding]:
    present = _is_amperf_present(instance)
    if instance.daemon:
        needed, reason = (
            instance.daemon.status["pause_required"],
            instance.daemon.status["pause_reason"],
        )
    else:
        need, reason = decide(instance.config.amperf, present, instance.inventory)
        needed = need != "no_pause"
    # The GPUs' own need, whatever the config says.
    why = instance.inventory.why_pause() if instance.inventory.gpus else None
    if present and why and not needed:
        yield _PAUSE.warning(
            f"Slots will not pause AMPerf, because {reason}, but {why}.",
            "Unless you know that these GPUs need no pause, set `amperf.pause: auto`.",
        )
    else:
        yield _PAUSE.ok(f"Slots need {'AMPerf paused' if needed else 'no pause'}: {reason}.")
    yield from _amperf(instance) if present else [_no_amperf(instance, needed, why)]


def _is_amperf_present(instance: Instance) -> bool:
    if instance.daemon:  # it may see what this container does not
        return bool(instance.daemon.status["monitor"]["state"] != "absent")
    return os.path.exists(instance.amperf_path)


def _no_amperf(instance: Instance, pause_needed: bool, why_pause: str | None) -> Finding:
    missing = f"There is no amperfd at {instance.amperf_path}"
    remedy = "Set `amperf.path`, or run the daemon outside this container"
    config = instance.config.amperf
    if pause_needed and config.pause == "always":
        message = f"{missing}, and `amperf.pause` is always, so every slot is refused."
        return _AMPERF.fault(message, f"{remedy}, or set `amperf.pause: auto`.")
    if pause_needed or config.path_is_set:
        return _AMPERF.fault(
            f"{missing}, which the config names. Slots that need a pause are refused.",
            "Correct `amperf.path`, or leave it out if this instance has no AMPerf. "
            "Then run `dsw-agent install`.",
        )
    if why_pause and "DSW_INSTANCE_ID" in os.environ:
        message = f"{missing}, though this is a DSW instance and {why_pause}."
        return _AMPERF.warning(message, f"{remedy}. Only Lingjun instances are known to have one.")
    return _AMPERF.ok(f"{missing}, so there is nothing to pause.")


def _amperf(instance: Instance) -> Iterator[Finding]:
    state = instance.daemon.status["monitor"]["state"] if instance.daemon else None
    amperf = instance.own_amperf()
    if amperf and os.geteuid() == 0 and (found := trust.weakness(amperf.path)):
        message = f"Root runs {amperf.path}, which another user could change: {found}."
        yield _AMPERF.fault(message, f"{found.mend()}.")
    elif state == "paused":
        yield _AMPERF.ok("The daemon has paused it for a slot.")
    elif amperf:
        yield _ask(amperf)
    else:
        yield _judge(state, "reported by the daemon")


def _ask(amperf: Amperf) -> Finding:
    answer = asyncio.run(amperf.status())
    if amperf.recent_calls[-1].exit_code in (126, 127):
        return _AMPERF.fault(
            f"amperfd cannot be run: {answer.words}.",
            f"Run the daemon as root, and see `ls -lL {shlex.quote(str(amperf.path))}`.",
        )
    if answer.result == "timeout":
        return _AMPERF.fault(
            f"`amperfd profmetric --status` gave {answer.words}.",
            "Raise `amperf.call_timeout`. If it never answers, ask the platform's support.",
        )
    return _judge(answer.result, f"amperfd says: {answer.words}")


def _judge(state: str | None, source: str) -> Finding:
    if state == "collecting":
        return _AMPERF.ok("It is collecting.")
    if state in ("paused", "paused_externally"):
        return _AMPERF.warning(
            "Someone else has paused it, and slots wait until that pause ends.",
            "If it was you, run `amperfd profmetric --resume`. It expires within 10 minutes.",
        )
    return _AMPERF.warning(
        f"Its status is not understood ({source}), so pauses by others are not detected.",
        "Profiling may still work. Run `dsw-agent doctor --live`, and attach the transcript to a "
        "bug report.",
    )
