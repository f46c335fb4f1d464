"""Starts a dry run again, with the stand-in for the library whose lack has ended it."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from fakepg._device.libraries import refusals
from fakepg._model import Config
from fakepg._sandbox.dry_run import Sandbox
from fakepg._sandbox.folders import private_folder

Ran = TypeVar("Ran")


def until_served(
    run: Callable[[Config], Ran],
    has_failed: Callable[[Ran], bool],
    config: Config,
    sandbox: Sandbox,
    notice: Callable[[str], None],
) -> tuple[Ran, Config]:
    """What the last call of `run` gives, and the config for later runs, with its stand-ins.

    A job that may have changed real files runs only once.
    """
    if sandbox.entrance is None or config.cuda != "virtual":
        return run(config), config
    with contextlib.ExitStack() as stack:
        folder = config.folder or stack.enter_context(private_folder())
        sandbox.share(folder)
        sandbox.start_again()
        while True:
            ran = run(replace(config, folder=folder))
            lacked = [each for each in refusals.lacked_in(folder) if each not in config.libraries]
            if not (lacked and has_failed(ran)):
                return ran, config
            notice(refusals.starting_again(lacked))
            sandbox.discard()
            config = replace(config, libraries=(*config.libraries, *lacked))
