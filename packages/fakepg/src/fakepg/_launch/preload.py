"""What a template imports for a script's ranks. A wrong choice costs time, and nothing else."""

import ast
import re
import sys
from pathlib import Path

from fakepg._compat import internals
from fakepg._device import switch
from fakepg._model import Config
from fakepg._rank.script import Script


def modules_for(script: Script, config: Config) -> list[str]:
    modules = [switch.PRELOAD] if config.cuda == "virtual" else []
    if not _is_light(script):
        modules += internals.HEAVY_MODULES
    if config.is_inspected:
        modules.append("fakepg._check.rank.inspector")
    if config.drills:
        modules.append("fakepg._drills.rank.inspector")
    if config.shapes_only:
        modules.append("fakepg._rank.shapes_only")
    return modules


def _is_light(script: Script) -> bool:
    """Whether the script plainly needs none of torch's heavy modules."""
    try:
        source = Path(script.target).read_bytes()
        nodes = list(ast.walk(ast.parse(source)))
    except (OSError, SyntaxError, ValueError):
        return False
    imported = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    imported += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)]
    light = {*sys.stdlib_module_names, "torch", "numpy", "fakepg"}
    heavy = re.search(rb"optim|compile|[pP]arallel|checkpoint|fsdp|distributed\.tensor", source)
    return not heavy and all(name.partition(".")[0] in light for name in imported)
