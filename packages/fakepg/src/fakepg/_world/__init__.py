"""World mode: every rank runs, and a fault is decided and explained.

The caller's process is the supervisor. The ranks meet in shared memory, and answer the supervisor
through an agent thread.
"""
