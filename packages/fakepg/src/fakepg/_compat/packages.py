"""Where Python's installed packages are."""

import site
import sys
import sysconfig


def folders() -> list[str]:
    """A cluster's modules, and an environment that builds on another, add theirs to the path."""
    added = (e for e in map(str, sys.path) if e.endswith(("/site-packages", "/dist-packages")))
    own = map(sysconfig.get_path, ("purelib", "platlib"))
    return [*dict.fromkeys((*site.getsitepackages(), *own, *added))]
