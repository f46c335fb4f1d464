"""The one way in which a rank runs, and the one launcher of processes.

`rank.run_rank` runs a job's body in this process. A `launcher.Launcher` has each rank's process
forked by a template, which has imported torch and run nothing.
"""
