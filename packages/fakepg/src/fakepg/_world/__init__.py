"""World mode: every rank runs, and a fault is decided and explained.

The caller's process has the `supervisor`. `forking.run` and `commands.run` get it its ranks, and
`result.follow` makes the one report of what they did.
"""
