"""Drills: after its first run, `check` runs a job again with one thing changed, and compares.

`schedule.py` lists the drills, and each has a file. They run in the supervisor, and get their runs
from a `Bench`. `rank/` makes the change inside each rank, and fills in a `Logbook`.

Runs are compared with a control run, and not with the first one, whose tape and compiled code round
otherwise.
"""
