"""Puts the C++ sources into every distribution, and a binary into wheels built beside torch."""

import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CoreHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            return
        in_sdist = (root / "csrc").is_dir()
        sources = root / "csrc" if in_sdist else root.parents[1] / "csrc"
        if self.target_name == "sdist":
            if not in_sdist:
                build_data["force_include"][str(sources)] = "csrc"
            return

        build_data["force_include"][str(sources)] = "fakepg/_backend/core/csrc"
        if not all(map(importlib.util.find_spec, ("torch", "ninja"))):
            return  # The first use compiles it.
        sys.path.insert(0, str(root / "src"))
        from fakepg._backend.core import build

        try:
            binary = build.compile_core(sources, Path(self._scratch.name))
        except build.BuildError as error:
            self.app.display_warning(f"This wheel has the core's sources but no binary: {error}")
            return
        build_data["force_include"][str(binary)] = (
            f"fakepg/_backend/core/{build.binary_name(sources)}"
        )
        build_data["pure_python"] = False
        build_data["infer_tag"] = True

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
