"""Applies a table of wrappers when their module is imported, and takes them off again."""

import importlib
import sys
import threading
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import wrapt

from llm_otel._core.guard import guarded, logger

Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class Patches:
    """Wrappers for the methods of one module, keyed by `Class.method`."""

    def __init__(self, module: str, wrappers: Mapping[str, Wrapper]) -> None:
        self._module = module
        self._wrappers = wrappers
        self._lock = threading.RLock()
        self._wanted = False
        self._awaiting_import = False
        self._applied: list[tuple[type, str, Any]] = []

    def apply(self) -> None:
        self._wanted = True
        if self._module in sys.modules:
            # Loads nothing new, but waits for a thread that is halfway through the import.
            self._patch(importlib.import_module(self._module))
        elif not self._awaiting_import:
            self._awaiting_import = True
            wrapt.register_post_import_hook(self._patch, self._module)

    def remove(self) -> None:
        with self._lock:
            self._wanted = False
            for owner, name, wrapper in reversed(self._applied):
                if vars(owner)[name] is wrapper:
                    setattr(owner, name, wrapper.__wrapped__)
            # Our wrappers are enabled by this list being non-empty, so one that is buried under
            # someone else's stays where it is and passes calls straight through.
            self._applied.clear()
            self._applied = []

    @guarded
    def _patch(self, module: ModuleType) -> None:
        with self._lock:
            self._awaiting_import = False
            if self._applied or not self._wanted:
                return
            for path, wrapper in self._wrappers.items():
                class_name, name = path.split(".")
                bases = getattr(getattr(module, class_name, None), "__mro__", ())
                owner = next((base for base in bases if name in vars(base)), None)
                if owner is None:
                    logger.warning(
                        "llm_otel: this version of %s has no %s, so some figures will be absent.",
                        self._module,
                        path,
                    )
                    continue
                enabled: Any = self._applied
                patched = wrapt.FunctionWrapper(vars(owner)[name], wrapper, enabled)
                self._applied.append((owner, name, patched))
                setattr(owner, name, patched)
