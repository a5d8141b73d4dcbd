"""Traces of the PyTorch profiler: as people save them, broken, too large, and private."""

import codecs
import gzip
import json

import pytest

from dsw_agent.errors import UsageError
from dsw_agent.report.read import torch
from report.exports import EPOCH
from report.jobs import repeat
from report.reporting import by_name, report_of
from support.tools import cli

_OLD_CATEGORIES = {
    "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
    "cuda_runtime": "Runtime",
    "user_annotation": "Operator",
}


def step(job, number):
    with job.range(f"ProfilerStep#{number}"):
        job.train()


@pytest.fixture
def trace():
    return repeat(6, step).trace()


@pytest.fixture
def read(tmp_path):
    def read(content, name="trace.json"):
        (tmp_path / name).write_bytes(
            content if type(content) is bytes else json.dumps(content).encode()
        )
        report = report_of(tmp_path / name)
        del report["segments"]
        return report

    return read


def test_a_trace_gives_the_same_tables_as_nsys_does(tmp_path):
    job = repeat(6, step)
    ours, theirs = (
        report_of(job.torch(tmp_path / "a.json")),
        report_of(job.nsys(tmp_path / "a.sqlite")),
    )
    for table in ("kernels", "memory", "cuda_api", "kernel_classes", "gpus", "idle_calls"):
        assert ours[table] == theirs[table]
    assert ours["ranges"][0]["kernel_ns"] == theirs["ranges"][0]["kernel_ns"]
    assert (ours["profiler"], ours["warnings"]) == ("torch", [])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: text.replace(b', "', b',\r\n"'),
        gzip.compress,
        lambda text: gzip.compress(text[:999]) + gzip.compress(text[999:]),
    ],
    ids=["BOM", "CRLF", "gzip under a plain name", "gzip in two parts"],
)
def test_a_trace_reads_the_same_however_it_was_saved(trace, read, save):
    assert read(save(json.dumps(trace).encode())) == read(trace)


def test_the_format_of_2021_keeps_its_nanoseconds(trace, read):
    expected = read(trace)
    del trace["baseTimeNanoseconds"]
    for event in trace["traceEvents"]:
        whole, fraction = divmod(round(event["ts"] * 1000) + 123, 1000)
        event |= {"cat": _OLD_CATEGORIES[event["cat"]], "tid": str(event["tid"])}
        event["ts"] = f"<{EPOCH * 10**6 + whole}.{fraction:03}>"
    trace["traceEvents"].reverse()
    old = read(json.dumps(trace).replace('"<', "").replace('>"', "").encode())
    assert (old["gpus"], old["ranges"]) == (expected["gpus"], expected["ranges"])


def test_annotations_on_the_gpu_are_neither_work_nor_steps(trace, read):
    expected = read(trace)
    mark = {"ph": "X", "name": "ProfilerStep#1", "pid": 0, "tid": 7, "ts": 1000, "dur": 9000}
    trace["traceEvents"] += [mark | {"cat": cat} for cat in ("gpu_user_annotation", "Trace")]
    trace["traceEvents"] += [{"ph": "M", "name": "process_name", "args": {"device": "x"}}]
    assert read(trace) == expected


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[: len(text) // 2], r"cut short in line \d"),
        (
            lambda text: text.replace(b'"dur": 5.0', b'"dur": N/A', 1),
            r"line 7\d is broken.*byte \d",
        ),
        (lambda text: text.replace(b"ProfilerStep#2", b'a"b'), r"line \d+ is broken"),
        (lambda text: text.replace(b"ProfilerStep#2", b"\xff"), "event 3 .* UTF-8"),
        (lambda text: text.replace(b'"dur": 5.0', b'"dur": []', 1), "event 7 .*dur"),
        (lambda text: text.replace(b'"dur": 5.0', b'"dur": 1e300', 1), "event 7 "),
        (lambda text: gzip.compress(text)[:-99], "gzip data is cut short"),
        (lambda _: b'{"lr": 0.1}', "JSON, but no PyTorch trace"),
        (lambda _: b'[{"ph": "X"}]', "JSON, but no PyTorch trace"),
        (lambda _: b'{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1}]}', "no PyTorch trace"),
        (lambda _: b'{"a":' + b"[" * 10**5, "cannot be read|cut short"),
    ],
)
def test_a_broken_trace_gets_an_error_that_says_where(trace, read, damage, words):
    with pytest.raises(UsageError, match=words):
        read(damage(json.dumps(trace, indent=1).encode()))


@pytest.mark.parametrize("save", [bytes, gzip.compress])
def test_a_trace_past_the_limit_is_refused(trace, read, monkeypatch, save):
    monkeypatch.setattr(torch, "MAX_BYTES", 20_000)
    with pytest.raises(UsageError, match="over 20 kB, the limit for a trace"):
        read(save(json.dumps(trace).encode()))


def test_without_gpu_work_the_optimizer_gives_the_step_and_an_operator_does_not(read):
    events = [
        {"ph": "X", "cat": cat, "name": name, "pid": 5, "tid": 5, "ts": 900 * n + at, "dur": 99}
        for n in range(9)
        for cat, name, at in (
            ("cpu_op", "detach_", 0),
            ("cpu_op", "detach_", 200),
            ("user_annotation", "Optimizer.step#SGD.step", 400),
        )
    ]
    steps = read({"traceEvents": events})["steps"]
    assert (steps["name"], steps["mean_ns"]) == ("Optimizer.step#SGD.step", 900_000)


def test_a_folder_holds_ranks_and_other_json_files(tmp_path):
    for rank in (0, 1):
        repeat(6, step, rank=rank, pid=100 + rank).torch(tmp_path / f"rank{rank}.pt.trace.json.gz")
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    report = report_of(tmp_path)
    assert [gpu["rank"] for gpu in report["gpus"]] == [0, 1] and report["warnings"] == []
    assert by_name(report["ranges"])["ProfilerStep##"]["count"] == 12


def test_nothing_private_reaches_a_report_or_the_cache(trace, tmp_path):
    frame = {"ph": "X", "cat": "python_function", "pid": 100, "tid": 100, "ts": 1000, "dur": 50}
    trace["traceEvents"].append(frame | {"name": "/home/secret/train.py(3): main"})
    trace["traceEvents"][0]["args"]["Call stack"] = "/home/secret/train.py(3)"
    trace |= {"traceName": "/home/secret/a.json", "environment": {"TOKEN": "secret"}}
    (tmp_path / "a.json").write_text(json.dumps(trace))
    environment = {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = cli("report", "a.json", "--json", "--html", "a.html", cwd=tmp_path, env=environment)
    (entry,) = tmp_path.glob("cache/dsw-agent/summaries/*")
    assert json.loads(done.stdout)["steps"]["count"] == 5
    assert (
        b"secret"
        not in done.stdout.encode() + entry.read_bytes() + (tmp_path / "a.html").read_bytes()
    )
