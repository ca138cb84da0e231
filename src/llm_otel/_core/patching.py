"""Applies a table of wrappers when their module is imported, and takes them off again."""

import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple, cast

import wrapt

from llm_otel._core.guard import guarded, logger, report

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Wrapper = Callable[[Any, Any, Args, Kwargs], Any]


class Direct(NamedTuple):
    """Makes a plain function to stand in for a method, where even wrapt costs too much.

    It is never switched off, so it must do nothing unless an ordinary wrapper is under way.
    """

    replace: Callable[[Any], Callable[..., Any]]


class Patches:
    """Wrappers for one module, keyed by `Class.method` or `function`.

    `Class.new|old` is a method that has been renamed, and `Class.method?` one that may not exist.
    """

    def __init__(self, module: str, wrappers: Mapping[str, Wrapper | Direct]) -> None:
        self._module = module
        self._wrappers = wrappers
        self._lock = threading.RLock()
        self._wanted = False
        self._awaiting_import = False
        self.is_whole = True  # No hook was found to be missing.
        self._applied: list[tuple[object, str, Any]] = []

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
            self.is_whole = True
            for path, wrapper in self._wrappers.items():
                class_name, _, names = path.removesuffix("?").rpartition(".")
                bases = getattr(getattr(module, class_name, None), "__mro__", ())
                bases = bases if class_name else (module,)
                found = [(b, name) for name in names.split("|") for b in bases if name in vars(b)]
                if not found:
                    if not path.endswith("?"):
                        self.is_whole = False
                        report_missing(self._module, [f"figures that need {path}"])
                    continue
                owner, name = found[0]
                original, enabled = vars(owner)[name], cast(Any, self._applied)
                patched: Any
                if isinstance(wrapper, Direct):
                    patched = functools.wraps(original)(wrapper.replace(original))
                else:
                    patched = wrapt.FunctionWrapper(original, wrapper, enabled)
                self._applied.append((owner, name, patched))
                setattr(owner, name, patched)


def report_missing(library: str, absent: list[str]) -> None:
    if absent:
        logger.warning(
            "llm_otel: this version of %s lacks hooks, so these are absent: %s.",
            library,
            "; ".join(absent),
        )


def tap(owner: object, method: str, after: Callable[..., object]) -> bool:
    """For as long as `owner` lives, pass each call's result and then its arguments to `after`.

    False if there is no such method.
    """
    original = getattr(owner, method, None)
    if original is None:
        return False

    def tapped(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        try:
            after(result, *args, **kwargs)
        except Exception as fault:
            report(fault, f"following {method}")
        return result

    setattr(owner, method, tapped)
    return True


def arguments_of(method: Any, args: Args, kwargs: Kwargs) -> Kwargs:
    """A bound method's arguments by name."""
    return dict(zip(_parameters(method), args, strict=False)) | kwargs if args else kwargs


def with_argument(
    method: Any, args: Args, kwargs: Kwargs, name: str, value: object
) -> tuple[Args, Kwargs]:
    """The same call with one argument replaced, if it was given."""
    if name in kwargs:
        return args, kwargs | {name: value}
    given = _parameters(method)[: len(args)]
    if name not in given:
        return args, kwargs
    position = given.index(name)
    return (*args[:position], value, *args[position + 1 :]), kwargs


def _parameters(method: Any) -> tuple[str, ...]:
    return _parameters_after_self(getattr(method, "__func__", None)) or ()


@functools.lru_cache(maxsize=64)
@guarded
def _parameters_after_self(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)[1:]
