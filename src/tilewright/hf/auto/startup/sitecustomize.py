"""Imports `tilewright.hf.auto` as soon as a process has imported Transformers' models, and costs the others nothing."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

MODELS = "transformers.modeling_utils"


class _AfterModels:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != MODELS:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_enable(module: ModuleType) -> None:
            execute(module)
            importlib.import_module("tilewright.hf.auto")

        spec.loader.exec_module = execute_and_enable
        return spec


sys.meta_path.insert(0, _AfterModels())

# This file hides the installation's own, if it has one.
_hidden = importlib.machinery.PathFinder.find_spec(__name__, [x for x in sys.path if x != os.path.dirname(__file__)])
if _hidden is not None and _hidden.loader is not None:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
