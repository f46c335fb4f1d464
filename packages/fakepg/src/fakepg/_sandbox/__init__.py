"""Dry runs: a job sees its own writes, and none of them reaches the user's files.

`dry_run` is the side of fakepg's own process. It starts a `tracer`, which the kernel hands each
system call of the job that names a file (`syscalls`). The tracer finds the file (`paths`) in the
`layer` that holds the job's changes, and decides what happens in place of the call (`reads` and
`writes`). `uploads` and `trackers` keep results off the network.

The tracer runs without torch and without `fakepg/__init__.py`, so that it starts at once.
"""
