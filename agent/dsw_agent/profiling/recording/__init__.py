"""Recording in segments, whatever does the collecting. `profile` and `attach` share it.

schedule.py   the pure decision: when to ask for a slot, to start and to stop
loop.py       carries that decision out, with a collector.py
slots.py      the request to the daemon
limits.py     disk space and writing time
captures.py   those who ask an on-demand run for a segment
ending.py     why a segment ended
"""
