"""`fakepg check`, and the values of `--values`.

`rank/` watches the script from inside each rank. `judge/` runs in the supervisor, and makes
findings out of the ranks' traces. `trace.py` is the data that passes between them.
"""
