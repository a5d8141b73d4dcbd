"""The recorder: a process in its own session that runs the job under nsys, and records it.

run.py         the run from its first slot to its last message, and `runs`, `capture` and `stop`
trace.py       the job's nsys session, as a collector for `recording.loop`
job.py         the job
temp_files.py  the session's files in TMPDIR
"""
