"""The two ways to get the processes of a job's ranks.

To fork them, a `Launcher` asks a `Template`, which has imported torch and run nothing. A rank of a
world then runs `forked.main`.

To attach to those of a command, a variable leads each to `hook`, when it imports torch. There it
becomes an `attached.AttachedMember`, which asks the `hub` in fakepg's own process for a world.
"""

from fakepg._launch.launcher import Launcher
from fakepg._launch.output import Screen
from fakepg._launch.processes import Process, Processes
from fakepg._launch.template import Template
