"""A digest of a user's function: its code, and the values that it closes over or names.

It reads the compiled code, since a source file may have changed since it was run, and a cell has
none. So comments and layout do not count, and another version of Python gives another digest.
"""

import dis
import hashlib
import inspect
import os
import sys
import sysconfig
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel

_NOT_THE_USERS = "<frozen", sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}{os.sep}"
_LAYOUT = {"NOP", "EXTENDED_ARG", "PUSH_NULL"}
"""With these, and LOAD_METHOD, one function compiles differently in a cell and in a script."""


@dataclass(frozen=True)
class BySource:
    """A function that is known by its source text, and so alike under every version of Python.

    Without the `function`, it can still find the stored runs.
    """

    name: str
    digest: str
    function: Callable[..., Any] | None = None

    @classmethod
    def of(cls, function: FunctionType) -> Self:
        outside = [
            name
            for name, value in _globals_of(function).items()
            # A class body reads __name__ by itself.
            if name != "__name__" and not (isinstance(value, ModuleType) and _is_installed(value))
        ]
        if outside := [*outside, *function.__code__.co_freevars]:
            raise ValueError(
                f"{function.__name__} uses {', '.join(outside)} from outside itself, where a "
                "change would go unseen. Define all but installed modules inside the function."
            )
        source = inspect.getsource(function).strip().encode()
        return cls(function.__name__, hashlib.sha256(source).hexdigest()[:16], function)

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *arguments: Any) -> Any:
        if self.function is None:
            raise ValueError(f"Only the digest of {self.name} is here, and not its code.")
        return self.function(*arguments)


def fingerprint(value: object) -> str:
    if isinstance(value, BySource):
        return value.digest
    try:
        return hashlib.sha256(_Reader().text(value).encode()).hexdigest()[:16]
    except RecursionError:
        raise ValueError(
            f"{value!r:.60} uses an object that is nested too deeply to identify. Give it only the "
            "values that it needs."
        ) from None


class _Reader:
    """Turns a value into nested lists of text, which are the same in every process."""

    def __init__(self) -> None:
        self.seen: dict[int, tuple[int, object]] = {}
        self.modules: dict[ModuleType, set[str]] = {}
        """The user's own modules, each with the names that were read from it."""
        self.names: set[str] = set()

    def text(self, value: Any) -> str:
        """Also follow `helpers.RHO` into the user's modules, wherever they are passed."""
        text = repr(self.read(value))
        while members := tuple(self._unread_members()):
            text += repr(self.read(members))
        return text

    def _unread_members(self) -> Iterator[tuple[str, str, Any]]:
        for module, done in self.modules.items():
            for name in sorted(self.names.intersection(vars(module)) - done):
                done.add(name)
                yield module.__name__, name, vars(module)[name]

    def read(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if type(value) is tuple:
            return [self.read(item) for item in value]
        if isinstance(value, set | frozenset):
            return ["set", sorted(_Reader().text(item) for item in value)]
        if isinstance(value, ModuleType) and not _is_installed(value):
            self.modules.setdefault(value, set())
        if isinstance(value, ModuleType | torch.dtype | np.dtype):
            return getattr(value, "__name__", str(value))
        if isinstance(value, type) and _is_installed_class(value):
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, FunctionType | type | list | dict) or hasattr(value, "__dict__"):
            if id(value) in self.seen:
                return self.seen[id(value)][0]
            self.seen[id(value)] = len(self.seen), value  # kept alive, so that its id is not reused
        return self.read(self._parts(value))

    def _parts(self, value: Any) -> tuple[Any, ...]:
        if type(value) in (list, dict):
            return type(value), *(value.items() if isinstance(value, dict) else value)
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().to_dense().flatten().contiguous()
            return value.dtype, *value.shape, _digest(flat.view(torch.uint8).numpy())
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.dtype, *value.shape, _digest(value)
        if isinstance(value, CodeType):
            return _instructions(value)
        if isinstance(value, FunctionType):
            return _function_parts(value, self.names)
        if isinstance(value, type):
            own = sorted(vars(value).items())
            return value.__name__, value.__bases__, *(each for each in own if _is_written(*each))
        if isinstance(value, property | cached_property):
            return (value.fget, value.fset) if isinstance(value, property) else (value.func,)
        if isinstance(value, BaseModel):
            return type(value), dict(value)
        has_settings = isinstance(value, partial) or not _is_installed_class(type(value))
        if callable(value) and "__wrapped__" in dir(value) and not has_settings:
            return type(value), value.__wrapped__  # staticmethod, lru_cache and the like
        return _pickled_parts(value)


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def _is_in_a_library(path: str) -> bool:
    return path.startswith(_NOT_THE_USERS) or "site-packages" in path or "dist-packages" in path


def _is_installed(module: ModuleType | None) -> bool:
    if module is None or module is sys.modules["__main__"]:
        return False
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", [])]
    return all(_is_in_a_library(f"{place}{os.sep}") for place in places if place)


def _is_installed_class(kind: type) -> bool:
    if kind.__module__ == "builtins":  # also the home of a class that exec() has made
        return not any(map(inspect.isfunction, vars(kind).values()))
    return _is_installed(sys.modules.get(kind.__module__))


def _is_written(name: str, value: object) -> bool:
    """Tell what the author of a class put there from Python's own bookkeeping."""
    return inspect.isfunction(value) or not name.startswith(("__", "_abc_"))


def _function_parts(function: FunctionType, names: set[str]) -> tuple[Any, ...]:
    """Every name and attribute that the function uses is added to `names`."""
    code, closed = function.__code__, []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            closed.append(cell.cell_contents)
    # A script is the user's wherever it lies, as a notebook's source does in an installed copy.
    if _is_in_a_library(code.co_filename) and function.__globals__.get("__name__") != "__main__":
        return function.__module__, code.co_qualname, *closed  # a decorator's holds the user's
    names.update(each.argval for each in _all_instructions(code) if each.opcode in dis.hasname)
    defaults = function.__defaults__, function.__kwdefaults__
    return code, *defaults, vars(function), closed, _globals_of(function)


def _globals_of(function: FunctionType) -> dict[str, Any]:
    used = _all_instructions(function.__code__)
    read = sorted({each.argval for each in used if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
    return {name: function.__globals__[name] for name in read if name in function.__globals__}


def _all_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _all_instructions(inner)


def _instructions(code: CodeType) -> tuple[Any, ...]:
    bytecode: Any = dis.Bytecode(code)
    kept = [each for each in bytecode if each.opname not in _LAYOUT]
    offsets = [each.offset for each in kept]

    def argument(each: dis.Instruction) -> Any:
        if each.opcode in dis.hasconst:
            return code.co_consts[each.arg or 0]
        return bisect_left(offsets, each.argval) if each.opcode in dis.hasjrel else each.argval

    guarded = [bisect_left(offsets, at) for entry in bytecode.exception_entries for at in entry[:3]]
    body = ((each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(each)) for each in kept)
    return *map(str, inspect.getargs(code)), *guarded, *body


def _pickled_parts(value: Any) -> tuple[Any, ...]:
    """Take an object apart as pickle would. An open file, a lock or the like is only its type."""
    try:
        parts = value.__reduce_ex__(4)
    except Exception:
        return (type(value),)
    if isinstance(parts, str):
        return getattr(value, "__module__", None), parts

    def is_cached(name: object) -> bool:
        return isinstance(getattr(type(value), str(name), None), cached_property)

    def plain(part: Any) -> Any:
        if type(part) is dict:
            return tuple(item for item in part.items() if not is_cached(item[0]))
        return tuple(part) if isinstance(part, Iterator) else part

    return tuple(map(plain, parts))
