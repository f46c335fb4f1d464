"""Gives the drills a template that has imported the job's libraries."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fakepg._drills.logbook import Imports
from fakepg._launch import Template
from fakepg._launch.warming import Libraries
from fakepg._model import Config
from fakepg._rank.process import Surroundings
from fakepg._sandbox.dry_run import Sandbox
from fakepg._world import forking
from fakepg._world.result import Result

_FEWEST_MODULES = 200
"""Fewer are imported sooner than a template starts."""
_MOST_TRIES = 4
_OF_LAUNCHERS = ("SLURM_", "OMPI_", "PMI", "LOCAL_")

Fork = Callable[[Callable[[], Any], Config], Result]


def forks(
    imports: Sequence[Imports],
    config: Config,
    preload: Sequence[str],
    sandbox: Sandbox,
    stack: contextlib.ExitStack,
) -> Fork | None:
    """`imports` has each rank's. The template lasts until the stack is closed."""
    libraries = _shared_by(imports, config, sandbox)
    for tries_left in reversed(range(_MOST_TRIES)):
        if len(libraries.modules) < _FEWEST_MODULES:
            break
        template = stack.enter_context(contextlib.closing(Template.started(preload)))
        sandbox.share(template.folder)
        if not (imported := template.import_all(libraries, config.timeout)):
            break
        if imported.count == len(libraries.modules):
            sandbox.spare(template.process)
            return _fork_of(template, imported.variables, imports[0].path, sandbox)
        template.close()
        # The last try has only those that were safe. Others leave out one more package.
        modules, unsafe = libraries.modules, libraries.modules[imported.count].partition(".")[0]
        rest = [each for each in modules[imported.count :] if each.partition(".")[0] != unsafe]
        kept = [*modules[: imported.count], *(rest if tries_left > 1 else ())]
        libraries = replace(libraries, modules=kept)
    return None


def _fork_of(
    template: Template, variables: dict[str, str], path: Sequence[str], sandbox: Sandbox
) -> Fork:
    """The imports will not run again, so each rank gets the variables and the path they left."""

    def fork(body: Callable[[], Any], config: Config) -> Result:
        config = replace(config, environment={**config.environment, **variables})
        body = functools.partial(_with_path, path, body)
        return forking.run(body, config, template, sandbox, lambda notice: None)

    return fork


def _with_path(path: Sequence[str], body: Callable[[], Any]) -> Any:
    sys.path += [each for each in path if each not in sys.path]
    return body()


def _shared_by(imports: Sequence[Imports], config: Config, sandbox: Sandbox) -> Libraries:
    first, *others = imports
    modules = {*first.modules}.intersection(*(each.modules for each in others))
    own = {*config.variables(0), *(e for e in first.variables if e.startswith(_OF_LAUNCHERS))}
    own |= {name for each in others for name, _ in first.variables.items() ^ each.variables.items()}
    own = own.union(*(each.users_variables for each in imports))
    common = {name: value for name, value in first.variables.items() if name not in own}
    return Libraries(
        modules=[name for name in first.modules if name in modules],
        config=config,
        surroundings=Surroundings(common, sandbox.entrance, os.getcwd(), path=first.path),
        own_variables=own,
        users_modules=set().union(*(each.users_modules for each in imports)),
    )
