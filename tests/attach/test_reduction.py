"""From py-spy's traces to pieces, and the rates that the budget allows."""

import gzip
import json

import pytest

from dsw_agent.attach import pieces, stacks
from dsw_agent.attach.reduction import Reduction
from dsw_agent.attach.spy import Recording
from dsw_agent.errors import UsageError

PID, ZERO = 7, 1000.0
MAIN = ("<module>", "/home/ada/project/train.py", 9)
JOIN = ("Thread.join", "/usr/lib/python3.11/threading.py", 1119)


def line(number):
    return ("step", "/home/ada/project/model/net.py", number)


def trace(end=10, **threads):
    """Each thread is a list of (seconds, stack). All frames close at the end, as in py-spy."""
    events = []
    for tid, (name, samples) in enumerate(threads.items(), 100):
        before = []
        for seconds, stack in [*samples, (end, None)]:
            now = [] if stack is None else [(f"thread (0x{tid}): {name}", "", 0), *stack]
            same = next(
                (i for i, (a, b) in enumerate(zip(before, now, strict=False)) if a != b),
                min(len(before), len(now)),
            )
            for phase, frames in (("E", before[same:][::-1]), ("B", now[same:])):
                events += [
                    {"name": function, "args": {"filename": file, "line": number}, "ph": phase}
                    | {"tid": tid, "ts": round(seconds * 1e6)}
                    for function, file, number in frames
                ]
            before = now
    return json.dumps(events).encode()


def reduced(text, alive=(), failures=(), blind=(), ended=10):
    piece = pieces.Piece(started=ZERO, ended=ZERO + ended, processes=[pieces.Process(PID)])
    failures, blind = [ZERO + t for t in failures], [(ZERO + a, ZERO + b) for a, b in blind]
    recording = Recording(PID, 10, ZERO, ZERO + ended, text, failures, blind)
    Reduction(piece).add(recording, lambda _: set(alive))
    return piece


def lines(piece, thread=0):
    found = piece.threads[thread]
    return [
        (time / 1e6, None if stack == pieces.UNKNOWN else piece.frames[piece.innermost[stack]].line)
        for time, stack in zip(found.times_us, found.stacks, strict=True)
    ]


MOVING = [(1, [MAIN, line(1)]), (2, [MAIN, line(2)]), (6, [MAIN, line(1)])]


def test_each_stack_is_kept_once_with_the_times_of_its_changes():
    piece = reduced(trace(MainThread=MOVING, Other=[(1, [line(5)])]), ended=9)
    assert lines(piece) == [(1, 1), (2, 2), (6, 1), (9, None)]
    assert (len(piece.threads), len(piece.callers)) == (1, 3)


def test_samples_that_keep_failing_are_not_a_stall():
    failures = [3 + n / 10 for n in range(29)]
    assert lines(reduced(trace(MainThread=MOVING), failures=failures))[1:4] == [
        (2, 2),
        (3, None),
        (6, 1),
    ]
    assert lines(reduced(trace(MainThread=MOVING), failures=failures[::6]))[1:3] == [(2, 2), (6, 1)]


def test_time_in_which_py_spy_did_not_run_is_not_a_stall():
    assert lines(reduced(trace(MainThread=MOVING), blind=[(2.5, 6.2)])) == [
        *((1, 1), (2, 2), (2.5, None), (6, 1), (10, None))
    ]


def test_where_the_main_thread_waits_the_users_other_threads_are_kept_until_they_end():
    worker = [(1, [line(1)]), (2, [line(2)])]
    text = trace(MainThread=[(1, [MAIN, JOIN])], A=worker, B=worker, Library=[(1, [JOIN])])
    piece = reduced(text, alive={100, 101})
    assert [lines(piece, thread)[-2:] for thread in range(len(piece.threads))] == [
        [(1, 1119), (10, None)],
        [(2, 2), (10, None)],
        [(1, 1), (2, None)],
    ]


@pytest.mark.parametrize(
    ("path", "name", "own"),
    [
        ("/home/ada/project/model/net.py", "model/net.py", True),
        ("/mnt/data/tools/io.py", "tools/io.py", True),
        ("<string>", "<string>", True),
        ("/opt/conda/lib/python3.10/site-packages/torch/nn/module.py", "torch/nn/module.py", False),
        ("/usr/local/lib/python3.12/dist-packages/tqdm/std.py", "tqdm/std.py", False),
        ("/usr/lib/python3.11/queue.py", "queue.py", False),
        ("/opt/conda/bin/torchrun", "torchrun", False),
        ("/tmp/torchinductor_ada/x7/cx7.py", "cx7.py", False),
        ("<frozen runpy>", "<frozen runpy>", False),
    ],
)
def test_files_get_short_names_and_libraries_are_told_from_the_users_code(path, name, own):
    piece = reduced(trace(MainThread=[(1, [MAIN, ("f", path, 1)])]))
    assert piece.frames == [
        pieces.Frame("<module>", "train.py", 9, True),
        pieces.Frame("f", name, 1, own),
    ]


def test_a_piece_is_private_and_reads_back(tmp_path):
    piece = reduced(trace(MainThread=MOVING))
    pieces.save(tmp_path, 1, pieces.encode(piece))
    (path,) = tmp_path.iterdir()
    assert (pieces.load(path), path.stat().st_mode & 0o777) == (piece, 0o600)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "newer dsw-agent"),
        ({"callers": [0, 0, 0]}, "do not fit"),
        ({"frames": 1}, "cannot read"),
    ],
)
def test_a_newer_or_damaged_piece_is_refused(tmp_path, change, message):
    fields = json.loads(gzip.decompress(pieces.encode(reduced(trace(MainThread=MOVING)))))
    (path := tmp_path / "piece").write_bytes(gzip.compress(json.dumps(fields | change).encode()))
    with pytest.raises(UsageError, match=message):
        pieces.load(path)


@pytest.mark.parametrize(
    ("cost", "dense", "rank_rate", "helper_rate"),
    [(1e-4, True, 100, 20), (1e-4, False, 5, 1), (3e-3, True, 17, 3), (3e-3, False, 2, 1)],
)
def test_rates_fall_where_samples_are_costly(cost, dense, rank_rate, helper_rate):
    members = [pieces.Process(pid, is_helper=pid >= 8) for pid in range(16)]
    rates = stacks.rates(members, {0: cost}, 0, dense)
    assert list(rates.values()) == [rank_rate] * 8 + [helper_rate] * 8
