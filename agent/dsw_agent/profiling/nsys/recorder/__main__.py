"""The recorder's life: read the handover, record, wait for the job, and leave nothing behind."""

import os
import pickle
import signal
import sys
import threading
import traceback

from dsw_agent import exit_codes
from dsw_agent.profiling.nsys.handover import PASSED_ON, Handover
from dsw_agent.profiling.nsys.recorder.run import Run
from dsw_agent.text import write_stderr


def main() -> int:
    handover: Handover = pickle.load(sys.stdin.buffer)
    os.chdir(handover.plan.directory)
    os.umask(0o077)  # the job gets its own back
    run = Run(handover)
    signal.signal(signal.SIGHUP, lambda *_: None)
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: run.take_signal(number))
    for work in (run.follow_command_line, run.serve, run.keep_a_relay):
        threading.Thread(target=work, daemon=True).start()
    try:
        return run.complete()
    except Exception as error:  # Python's own exit code would look like the job's
        write_stderr(traceback.format_exc())
        run.say(f"the run failed: {error!r}")
        return exit_codes.AGENT_FAILED


sys.exit(main())
