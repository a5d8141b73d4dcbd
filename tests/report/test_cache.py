"""The cache saves work, and never changes a result."""

import os
from pathlib import Path

import numpy as np
import pytest

from dsw_agent.report.read import cache, nsys
from report.exports import Export, Phase, sample, stream, train
from report.reporting import report_of


@pytest.fixture
def entries(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home := tmp_path_factory.mktemp("cache")))
    return lambda: sorted(home.glob("dsw-agent/summaries/*"))


@pytest.fixture
def read(monkeypatch):
    """The names of the exports that are really read."""
    names, real = [], nsys.read
    monkeypatch.setattr(
        nsys, "read", lambda path, into: names.append(path.name) or real(path, into)
    )
    return names


def record(path):
    random = np.random.default_rng(0)
    launches = stream(random, ["a", "b"], 10**8)
    with Export(path) as export:
        train(export, 10, {"data": Phase(2), "work": Phase(8, ("k",))})
        export.kernels(*launches, correlationId=0)
        export.metrics(0, *sample(random, [launches], {"a": (9, 5), "b": (40, 1)}, 10**8))
    return path


def test_a_second_report_reads_only_what_is_new_and_is_the_same(tmp_path, entries, read):
    first = report_of(record(tmp_path / "1.sqlite"))
    assert first["dram"] and first["ranges"][0]["metrics"]
    assert report_of(tmp_path) == first
    record(tmp_path / "2.sqlite")
    assert report_of(tmp_path)["steps"]["count"] == 18
    assert read == ["1.sqlite", "2.sqlite"]
    assert entries()[0].parent.stat().st_mode & 0o777 == 0o700


def test_a_file_that_changed_is_read_again_even_with_its_old_size_and_time(tmp_path, entries):
    path = record(tmp_path / "a.sqlite")
    before = path.stat()
    report_of(path)
    path.write_bytes(path.read_bytes().replace(b"work", b"play"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert report_of(path)["ranges"][1]["name"] == "play"


def test_a_damaged_entry_is_not_used(tmp_path, entries):
    expected = report_of(record(tmp_path / "a.sqlite"))
    (entry,) = entries()
    good = entry.read_bytes()
    for damaged in (b"", good[: len(good) // 2], good.replace(b"work", b"play")):
        entry.write_bytes(damaged)
        assert report_of(tmp_path) == expected
        assert entry.read_bytes() == good


def test_the_least_recently_used_entries_go_at_the_limit(tmp_path, entries, read, monkeypatch):
    paths = [record(tmp_path / f"{n}.sqlite") for n in range(3)]
    report_of(*paths[:2])
    monkeypatch.setattr(cache, "MAX_BYTES", 2.5 * entries()[0].stat().st_size)
    for entry in entries():
        os.utime(entry, (0, 0))
    report_of(paths[0], paths[2])
    assert len(entries()) == 2
    report_of(paths[0], paths[2], paths[1])
    assert read == ["0.sqlite", "1.sqlite", "2.sqlite", "1.sqlite"]


def test_a_cache_folder_that_cannot_be_made_is_no_error(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path(os.devnull, "cache")))
    assert report_of(record(tmp_path / "a.sqlite"))["steps"]["count"] == 9
