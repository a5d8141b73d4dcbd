"""Refuses to read a report if that would fill the disk, which kills a job that nsys records."""

from dsw_agent.host.disk import Space
from dsw_agent.report.inputs import Unreadable
from dsw_agent.units import format_size


def require(space: Space, size: int) -> None:
    if size > space.left():
        raise refusal(space, f"reading it needs about {format_size(size)} more")


def refusal(space: Space, cause: str) -> Unreadable:
    return Unreadable(
        f"not enough disk space in {space.folder}: {cause}, and `report` leaves "
        f"{format_size(space.reserve)} free. Set TMPDIR to a folder on a larger disk"
    )
