"""Speeds up Triton's interpreter, which checks and promotes the types anew for every operation.

What an operation asks of the interpreter's builder depends only on its arguments' types and
constants, as in the compiler. So its first call goes through Triton and is recorded, and later
ones repeat the builder's calls on other data.
"""

from unittest import mock

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_ARITHMETIC = "add sub mul truediv floordiv mod and or xor lshift rshift".split()  # noqa: SIM905
_METHODS = [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")]
_METHODS += [f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "getitem")]
_FUNCTIONS = ["load", "store", "where", "minimum", "maximum", "dot", "fma", "exp", "exp2", "trans"]


def replay_operations(patch):
    """Call it once the interpreter has patched the language."""
    for owner, names in ((tl.tensor, [*_METHODS, "to"]), (tl, _FUNCTIONS)):
        for name in names:
            patch.setattr(owner, name, _replaying(getattr(owner, name)))


def _replaying(operation):
    recordings = {}

    def call(*arguments, **keywords):
        keywords.pop("_semantic", None)
        key, handles = [*keywords], []
        for value in (*arguments, *keywords.values()):
            if type(value) is tl.tensor:
                key.append(value.type.name)
                handles.append(value.handle)
            else:
                key.append(repr(value))  # unlike equality, it tells 1 from 1.0, and 0.0 from -0.0
        if recording := recordings.get(key := tuple(key)):
            return recording.replay(handles)
        recording = _Recording(handles)
        result = recording.record(operation, arguments, keywords)
        recordings[key] = recording
        return result

    return call


def _is_there(_):
    """In Triton's own code `if mask:` asks whether there is one. The interpreter would read it."""
    return True


class _Recording:
    """Stands in for the builder during one operation. Its values are numbered in one list: the
    operation's tensors, then the constants and results of the builder's calls as they come."""

    def __init__(self, handles):
        self._builder = interpreter.interpreter_builder
        self._values, self._calls = [], []
        self._varying = set(range(len(handles)))
        # Copies, since a later call may have two tensors where this one has the same twice.
        self._values += [TensorHandle(handle.data, handle.dtype) for handle in handles]

    def record(self, operation, arguments, keywords):
        copies = iter(self._values.copy())

        def copied(value):
            return tl.tensor(next(copies), value.type) if type(value) is tl.tensor else value

        with (
            mock.patch.object(interpreter.interpreter_semantic, "builder", self),
            mock.patch.object(tl.tensor, "__bool__", _is_there),
        ):
            result = operation(
                *map(copied, arguments), **{k: copied(keywords[k]) for k in keywords}
            )
        self._result, self._fields = self._number(result.handle), vars(result) | {"handle": None}
        for number in self._varying:
            self._values[number] = None
        return result

    def replay(self, handles):
        values = self._values.copy()
        values[: len(handles)] = handles
        for method, numbers, target in self._calls:
            values[target] = method(*map(values.__getitem__, numbers))
        result = object.__new__(tl.tensor)
        vars(result).update(self._fields, handle=values[self._result])
        return result

    def __getattr__(self, name):
        if not callable(method := getattr(self._builder, name)):
            return method

        def noted(*arguments):
            numbers = list(map(self._number, arguments))
            self._values.append(result := method(*arguments))
            if self._varying.intersection(numbers):  # any other result is a constant
                self._varying.add(target := len(self._values) - 1)
                self._calls.append((method, numbers, target))
            return result

        return noted

    def _number(self, value):
        if isinstance(value, TensorHandle):
            [number, *_] = (at for at, known in enumerate(self._values) if known is value)
            return number
        self._values.append(value)
        return len(self._values) - 1
