"""The other ranks wait for one."""

from collections.abc import Iterator

from dsw_agent.report import range_names
from dsw_agent.report.answers import waiting
from dsw_agent.report.answers.track import Track
from dsw_agent.report.findings.job import Job, quoted
from dsw_agent.report.model import Finding


def find(job: Job) -> Iterator[Finding]:
    ranks = waiting.of_ranks(job.steady)
    if ranks is None or (share := ranks.usual - ranks.own) < job.MIN_SHARE:
        return
    where, evidence = _where_it_is_slow(ranks.slow, job.steady.tracks)
    yield job.finding(
        "straggler",
        None,
        share,
        where,
        f"The other ranks wait {job.amount(share)} for {_name(ranks.slow, job)}:",
        f"they spend {ranks.usual:.0%} in communication, and it spends {ranks.own:.0%}.",
        evidence,
    )


def _name(track: Track, job: Job) -> str:
    host, gpu, rank = track.id
    facts = [f"rank {rank}"] * (rank is not None) + [f"GPU {gpu}"] * (gpu is not None)
    facts.append(f"process {track.pid}")
    if host and any(other.id.host != host for other in job.steady.tracks):
        facts.append(f"host {quoted(host)}")
    return facts[0] + f" ({', '.join(facts[1:])})" * (len(facts) > 1)


def _where_it_is_slow(slow: Track, tracks: list[Track]) -> tuple[str | None, str]:
    others = [track for track in tracks if track is not slow]

    def share(track: Track, path: str) -> float:
        """Of its time, without what the CPU spent waiting for the GPU."""
        row = track.ranges.get(path)
        return int((row["total"] - row["waiting"]).sum()) / int(track.lengths.sum()) if row else 0

    usual = {path: sum(share(each, path) for each in others) / len(others) for path in slow.ranges}
    extra = {path: share(slow, path) - usual[path] for path in usual if path != slow.step}
    path = range_names.innermost(extra, max(Job.MIN_SHARE, *extra.values(), 0) / 2)
    if path is not None:
        return range_names.name_of(path), (
            f"Look at {quoted(range_names.name_of(path))}, which takes {share(slow, path):.0%} "
            f"of the time there and {usual[path]:.0%} in the others."
        )
    computing = [
        int(track.time("compute").sum()) / int(track.lengths.sum()) for track in (slow, *others)
    ]
    if computing[0] - sum(computing[1:]) / len(others) >= Job.MIN_SHARE / 2:
        return None, "Its kernels take longer: check the size of its batches, and its GPU's clock."
    return None, "Its GPU waits for its CPU: check its input data and its CPU cores."
