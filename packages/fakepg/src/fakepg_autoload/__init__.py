"""The way into the processes of a command that fakepg runs.

torch calls `load` at the end of every `import torch`, so this stands outside the fakepg package
and does nothing unless fakepg has started the command.
"""

import os


def load() -> None:
    if os.environ.get("FAKEPG_COMMAND"):
        from fakepg._launch import hook

        hook.install()
