"""A run's folder is private, has one owner, and never costs the user a file."""

import os
import socket
from pathlib import Path

import pytest

from dsw_agent.errors import UsageError
from dsw_agent.profiling import manifest
from dsw_agent.profiling.manifest import Segment
from dsw_agent.profiling.output_names import Output
from dsw_agent.profiling.run_folder import RunFolder, new_manifest


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(pattern="out", out=None, force=False, **environment):
    return Output("nsys", out, pattern, force).names(environment)


def take(*words, **options):
    return RunFolder.take(names(*words, **options), new_manifest("nsys", None, ["app"], "", []))


def record(folder, status="ok", text="days of work"):
    segment = folder.add(Segment(index=folder.reserve_index(), started=1, ended=2, status=status))
    folder.report(segment.index).write_text(text)
    folder.update(segment, report=folder.report(segment.index).name)
    return segment


def whole_run(*words, text="days of work", **options):
    folder = take(*words, **options)
    folder.publish({"": record(folder, text=text)}, [".nsys-rep", ".sqlite"])
    folder.finish("finished", 0)
    return folder


@pytest.mark.parametrize(
    ("output", "name"),
    [
        ("train", "train"),
        ("train.nsys-rep", "train"),
        ("kernels.ncu-repz", "kernels"),
        ("profile.12345", "profile.12345"),
        ("runs/%q{JOB}_%h", "runs/%h-job_{host}"),
        ("on-%q{UNSET}", "on-%q{{UNSET}}"),
        ("100%%_%p", "100%_{pid}"),
        ("%%n", "%n"),
    ],
)
def test_the_profilers_output_names_the_folder(tmp_path, output, name):
    name = name.format(host=socket.gethostname(), pid=os.getpid())
    assert names(output, JOB="%h-job").folder == tmp_path / f"{name}.run"


def test_out_is_taken_as_it_stands(tmp_path):
    assert names(out="50%n.nsys-rep").folder == tmp_path / "50%n.nsys-rep"


def test_a_numbered_name_takes_the_first_number_that_no_run_or_report_has(tmp_path):
    whole_run(None)
    Path("report2.nsys-rep").touch()
    assert names(None).folder == tmp_path / "report3.run"


def test_a_program_or_a_source_folder_of_the_same_name_is_left_alone(tmp_path):
    Path("app").touch()
    Path("bench").mkdir()
    Path("bench/manifest.json").write_text('{"name": "a web app"}')
    for name in ("app", "bench"):
        assert whole_run(name, force=True).path == tmp_path / f"{name}.run"
        assert manifest.find_run(Path(f"{name}.nsys-rep")) == Path(f"{name}.run")
    assert os.listdir("bench") == ["manifest.json"]
    with pytest.raises(UsageError, match="is not a run's folder"):
        take(out="bench", force=True)


def test_a_run_is_found_by_its_name_whichever_release_made_it():
    whole_run("old", out="old")
    assert manifest.find_run("old") == Path("old")
    whole_run("old", force=True)
    assert manifest.find_run("old") == manifest.find_run("old.run") == Path("old.run")
    assert manifest.find_run("other") is None


def test_a_new_folder_is_private_and_the_users_own_keeps_its_mode():
    assert take("deep/out").path.stat().st_mode & 0o777 == 0o700
    Path("team").mkdir()
    Path("team").chmod(0o2775)
    assert take(out="team").path.stat().st_mode & 0o7777 == 0o2775
    assert {path.stat().st_mode & 0o777 for path in Path("team").iterdir()} == {0o600}


def test_an_earlier_run_is_refused_or_its_own_files_alone_are_moved_aside():
    whole_run()
    Path("out.run.old1").mkdir()
    Path("out.baseline").symlink_to("out.run/segment-001.nsys-rep")
    users = ["checkpoint.pt", "segment-001.sqlite", "segment-001_analysis.csv"]
    for name in users:
        Path("out.run", name).touch()
    with pytest.raises(UsageError, match="-f true"):
        take()

    new = take(force=True)
    assert set(users) <= set(os.listdir("out.run")) and Path("out.baseline").is_symlink()
    assert sorted(os.listdir("out.run.old2")) == ["manifest.json", "segment-001.nsys-rep"]
    assert not os.path.lexists("out.nsys-rep")
    assert new.reserve_index() == 2  # the user's export must not pass for the new report's


def test_a_live_run_keeps_its_folder_and_a_killed_one_is_read_and_replaced():
    live = take()
    record(live, "writing")
    live.add(Segment(index=2, started=3))
    assert manifest.load(live.path).state == "running"
    with pytest.raises(UsageError, match="belongs to a live run"):
        take(force=True)

    os.close(live.lock)
    found = manifest.load(live.path)
    assert (found.state, [s.status for s in found.segments]) == ("failed", ["ok", "failed"])
    take()
    assert Path("out.run.old1/segment-001.nsys-rep").read_text() == "days of work"


def test_a_run_that_recorded_nothing_or_never_wrote_its_manifest_is_replaced():
    record(empty := take(), "empty")
    empty.finish("finished", 0)
    os.close(take().lock)
    Path("out.run/manifest.json").unlink()
    assert take().path.name == "out.run"


def test_the_plain_name_is_a_copy_and_replaces_a_file_only_with_force(capsys):
    Path("out.nsys-rep").write_text("from plain nsys")
    whole_run()
    assert Path("out.nsys-rep").read_text() == "from plain nsys"
    assert "exists already and is kept" in capsys.readouterr().err

    whole_run(force=True, text="new")
    assert Path("out.nsys-rep").read_text() == "new"
    Path("out.nsys-rep").write_text("plain nsys with -f true")
    assert Path("out.run/segment-001.nsys-rep").read_text() == "new"
    assert not os.path.lexists("out.sqlite")


def test_an_argument_that_is_no_text_does_not_spoil_the_manifest():
    RunFolder.take(names(), new_manifest("nsys", None, [os.fsdecode(b"\xff")], "", []))
    assert manifest.load(Path("out.run")).command == ["\\udcff"]


def test_a_huge_manifest_is_refused_unread():
    Path("manifest.json").touch()
    os.truncate("manifest.json", 2 * 10**9)
    with pytest.raises(UsageError, match="of up to 64 MB"):
        manifest.load(Path())


def test_a_deeply_nested_manifest_is_refused_in_words():
    Path("manifest.json").write_text('{"format": 1, "x": ' + "[" * 100_000)
    with pytest.raises(UsageError, match="cannot read"):
        manifest.load(Path())
