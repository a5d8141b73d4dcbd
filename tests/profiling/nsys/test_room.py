"""Disks that fill, and reports that do not come out."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support.nsight import NO_CPU_DATA, job
from support.tools import cli, until

pytestmark = [pytest.mark.long, pytest.mark.needs("nsys")]


def fill(ballast):
    """The size is limited, so that a wrong path can never fill the machine's own disk."""
    with pytest.raises(OSError, match="No space left"):
        ballast.write_bytes(bytes(200 * 2**20))


def test_a_job_that_dies_of_a_full_tmpdir_under_plain_nsys_finishes(lab, agent):
    small, job = lab.small_disk(lab.temp, "300m"), lab.job("flood", "800000")
    witness = ["sh", "-c", '"$@"; echo $? > exit-code', "sh", *job]
    with subprocess.Popen([*small, *lab.line(job=witness)], stdout=subprocess.DEVNULL) as plain:
        code = until(lambda: (p := lab.path / "exit-code").exists() and p.read_text(), 120)
        plain.kill()
    assert int(code) > 128

    run = lab.profile(job=job, prefix=small)
    assert run.wait() == 0
    assert run.segments("failed") == []
    assert run.names(run.segments("ok")[0]) == {"step"}


def test_without_room_the_job_runs_and_recording_waits_with_no_slot(lab, agent):
    fill = ["sh", "-c", 'head -c 75M /dev/zero > "$TMPDIR/ballast" && exec "$@"', "sh"]
    run = lab.profile(prefix=[*lab.small_disk(lab.temp, "100m"), *fill])
    job = run.job()
    assert "recording waits: TMPDIR" in run.stderr
    assert agent.amperf.pauses == []

    subprocess.run(["rm", f"/proc/{job.pid}/root{lab.temp}/ballast"], check=True)
    run.until_recording()
    assert run.finish() == 7


def test_a_segment_ends_before_its_report_would_take_longer_than_a_cooldown(lab, agent):
    run = lab.profile("--max-segments 1", job=lab.job("flood"))
    assert run.until_segments(1)[0]["ended_by"] == "write_time"
    assert run.finish() == 0


def test_max_disk_bounds_the_folder_until_reports_are_moved_out(lab):
    run = lab.profile("--trace-only --max-disk 3MB", "--export=sqlite", lab.job("flood"))
    run.until_said("has reached --max-disk 3 MB")
    until(lambda: not run.segments("writing"))
    count = len(run.segments())
    until(
        lambda: (
            run.stderr.count("was not exported") + len(list(run.folder.glob("*.sqlite")))
            >= len(run.segments("ok"))
        )
    )
    assert sum(path.stat().st_size for path in run.folder.iterdir()) <= 3_000_000

    for path in run.folder.glob("segment-*"):
        path.unlink()
    until(lambda: len(run.segments()) > count)
    assert run.finish() == 0


def test_a_report_that_nsys_leaves_in_tmpdir_is_brought_home(lab, each_nsys):
    """`stop` returns 0 although a file of that name is in the way."""
    run = lab.profile("--trace-only")
    run.until_recording()
    (run.folder / "segment-001.nsys-rep").write_text("in the way")
    assert run.finish() == 7
    assert "first" in run.names(run.segments("ok")[0])
    assert (run.folder / "segment-001.nsys-rep").read_text() == "in the way"
    lab.until_nothing_is_left()


def test_on_a_full_disk_the_segment_fails_its_remains_are_kept_and_the_run_goes_on(lab):
    small = lab.small_disk(lab.path / "disk", "64m")
    run = lab.profile("--trace-only --out disk/out", prefix=small)
    disk = lab.path.joinpath(f"/proc/{run.job().pid}/root{lab.path}/disk")
    run.folder = disk / "out"
    run.until_recording()
    fill(disk / "ballast")
    run.until_said("segment 1 failed")

    (disk / "ballast").unlink()
    until(lambda: len(run.segments()) == 2)
    failed = run.segments()[0]
    assert failed["status"] == "failed"
    remains = failed["problem"].partition("its raw data is in ")[2].split(", ")
    assert lab.temp.joinpath(remains[-1]).stat().st_size > 0
    assert run.finish() == 7


@pytest.mark.cpu_data
def test_when_another_nsys_deletes_the_session_files_the_segment_is_not_called_good(lab, old_nsys):
    run = lab.profile("--trace-only", "--sample=process-tree")
    run.until_recording()
    other = [old_nsys, "profile", *NO_CPU_DATA, "-o", "other", "true"]
    subprocess.run(other, capture_output=True)

    (segment,) = run.until_segments(1, "failed")
    assert "another version of nsys" in segment["problem"]
    assert run.finish() == 7
    assert len(run.segments()) == 1


def test_a_job_with_a_tmpdir_of_its_own_is_in_every_segment(lab, each_nsys):
    (other := lab.path / "other").mkdir()
    run = lab.profile("--trace-only --segment 1.5s", f"-e TMPDIR={other}")
    assert run.job().environ()["TMPDIR"] == str(other)
    later = len(run.segments())
    until(lambda: len(run.segments()) > later + 1)
    assert run.finish() == 7
    assert "step" in run.names(run.segments()[later])


def test_when_nsys_writes_no_report_its_own_words_are_kept(lab):
    real = shlex.quote(lab.nsys)
    lab.spoil_nsys(
        f'[ "$1" = stop ] && {real} "$@" && rm out.run/*.nsys-rep && exec echo Import failed'
    )
    run = lab.profile("--trace-only --segment 1s --max-segments 1")
    assert "Import failed" in run.until_segments(1, "failed")[0]["problem"]
    assert run.finish() == 7


def test_a_report_that_a_read_only_folder_refuses_is_named_where_it_lies(lab):
    script = 'mount --bind disk disk && mount -o remount,bind,ro disk && exec "$@"'
    read_only = ["sh", "-c", script, "sh", *job("range=kept")]
    small = lab.small_disk(lab.path / "disk", "64m")
    run = lab.profile("--trace-only --out disk/out", job=read_only, prefix=small)
    assert run.wait() == 0
    (stray,) = lab.temp.glob("*.nsys-rep")
    assert str(stray) in run.stderr.splitlines()[-1]
    assert "OSError" not in run.stderr and "recorded nothing" not in run.stderr
    assert stray.stat().st_mode & 0o777 == 0o600
    assert "kept" in cli("report", "--json", stray).stdout


def test_by_default_a_run_leaves_three_quarters_of_the_free_space_to_its_job(lab):
    small = lab.small_disk(lab.path / "disk", "12m")
    script = '"$@" && head -c 8900K /dev/zero > disk/checkpoint'
    saving = ["sh", "-c", script, "sh", *lab.job("flood")]
    run = lab.profile("--trace-only --segment 0.5s --out disk/out", job=saving, prefix=small)
    run.until_said("a quarter of the space that was free")
    assert run.finish() == 0


def test_a_segment_without_events_is_called_empty(lab):
    run = lab.profile("--trace-only", job=["true"])
    assert run.wait() == 0
    assert [(s["status"], s["report"]) for s in run.segments()] == [
        ("empty", "segment-001.nsys-rep")
    ]
    assert "segment 1 is empty" in run.stderr


def test_capture_ranges_that_nsys_leaves_in_tmpdir_are_all_brought_home(lab):
    real = shlex.quote(lab.nsys)
    away = f'mv out.run away; touch out.run; {real} "$@"; rm out.run; exec mv away out.run'
    lab.spoil_nsys(f'[ "$1" = stop ] && {{ {away}; }}')
    flags = "-c nvtx -p hot --capture-range-end=repeat"
    run = lab.profile(flags=flags, job=job("hot=0.1", "hot=0.1", "hot=0.1"))
    assert run.wait() == 0
    assert [f"inside {n}" in run.names(s) for n, s in enumerate(run.segments(), 1)] == [True] * 3


def test_a_folder_that_is_deleted_mid_run_is_made_again(lab):
    run = lab.profile("--trace-only")
    run.until_recording()
    shutil.rmtree(run.folder)
    assert run.finish() == 7
    assert "first" in run.names(run.segments("ok")[0])


def test_when_another_program_fills_tmpdir_the_cause_is_named_and_the_run_ends_with_its_job(lab):
    small = lab.small_disk(lab.temp, "100m")
    run = lab.profile("--trace-only", job=job("pid=pid", "until=end", "exit=7"), prefix=small)
    ballast = Path(f"/proc/{run.job().pid}/root{lab.temp}/ballast")
    run.until_recording()
    fill(ballast)
    until(lambda: run.segments()[0]["status"] not in ("recording", "writing"))
    ballast.unlink()

    assert run.finish() == 7
    assert run.segments()[0]["problem"].startswith(f"TMPDIR, {lab.temp}, was full")
