"""One job under nsys, recorded in a segment per slot.

profile.py   the command line: it plans the run, then only shows messages and passes signals on
plan.py      what the user's `nsys profile` line asks for
binary.py    the installed nsys, and all that depends on its version
metrics.py   GPU metrics from an nsys with no job
gathering.py all that nsys has left of a segment
reports.py   what became of each segment
recorder/    a process of its own that carries the plan out, and outlives the command line
guard.py     a process that ends the collection if the recorder cannot
relay.py     a process that carries the job's output, so that its pipe never breaks
"""
