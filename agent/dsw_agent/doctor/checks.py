"""All checks, in the order in which they are shown."""

from collections.abc import Iterator

from dsw_agent.doctor import (
    amperf,
    attach,
    daemon,
    gpus,
    live,
    other_profilers,
    profilers,
    temp_folder,
)
from dsw_agent.doctor.commands import Commands
from dsw_agent.doctor.finding import Finding
from dsw_agent.doctor.instance import look_up


def run(commands: Commands, is_live: bool) -> Iterator[Finding]:
    instance = look_up()
    yield from daemon.check(instance)
    yield from gpus.check(instance.inventory)
    yield from amperf.check(instance)
    yield from other_profilers.check(instance)
    found = list(profilers.check(commands))
    yield from found
    yield from temp_folder.check()
    yield attach.check(instance, commands, {each.name: each.status for each in found})
    if is_live:
        nsys_works = any(each.name == "nsys" and each.status == "ok" for each in found)
        yield from live.check(instance, commands, nsys_works)
