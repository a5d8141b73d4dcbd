"""A job that never imports the agent. Files in its working folder steer it.

It runs until `end` exists. While `stall.RANK` exists, that rank saves a checkpoint and the others
wait for it. It notes each signal that it gets in `signals`.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

RANK = os.environ.get("RANK", "0")
COMPUTED = []
# A busy machine wakes py-spy up to 0.1 s late, so timed steps are far longer than that.
STEP_SECONDS = 2 if "timed" in sys.argv else 0.025


def load():
    time.sleep(0.6 * STEP_SECONDS)


def compute():
    began = time.time()
    while time.time() < began + 0.4 * STEP_SECONDS:
        pass
    COMPUTED.append(f"{began} {time.time()}\n")


def save():
    os.read(os.open(f"stall.{RANK}", os.O_RDONLY), 1)  # a pipe, which blocks until it is written


def barrier():
    while list(Path().glob(f"stall.[!{RANK}]")):
        time.sleep(0.1)


def train(local_secret):
    Path(f"ready.{os.getpid()}").touch()
    while not os.path.exists("end"):
        load()
        compute()
        if os.path.exists(f"stall.{RANK}"):
            save()
            os.unlink(f"stall.{RANK}")
        barrier()
        if os.path.exists("new-worker"):
            os.unlink("new-worker")
            fork_worker()


def decode():
    while not os.path.exists("end"):
        time.sleep(0.01)


def fork_worker():
    if not os.fork():
        decode()
        os._exit(0)


def note_signal(number, _):
    with open("signals", "a") as file:
        print(number, file=file)


if __name__ == "__main__":
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
        signal.signal(number, note_signal)
    devices = [os.open(word, os.O_RDONLY) for word in sys.argv if word.startswith("/dev/")]
    for _ in range(sys.argv.count("worker")):
        fork_worker()
    secret = "-".join(["local", "s3cret"])
    if "thread" in sys.argv:
        thread = threading.Thread(target=train, args=(secret,), name="thread-s3cret")
        thread.start()
        thread.join()
    else:
        train(secret)
    if "timed" in sys.argv:
        Path("computed").write_text("".join(COMPUTED))
