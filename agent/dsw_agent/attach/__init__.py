"""Watches a job that is already running, from outside. It never signals, stops or writes to it.

`job` finds the processes. There are three views of them: `utilization` (NVML), `stacks` (py-spy)
and GPU metrics, which are the recorder's. `watch` joins the first two into `pieces`.
"""
