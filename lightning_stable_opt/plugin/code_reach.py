"""What a function may do, from its bytecode and that of all the code that it can reach by name.

Each attribute name in a function is looked up on every object in its sight: its globals and closure, the
objects that it may be passed, and whatever those lookups find. This errs towards finding too much. It runs
none of the code, and needs no source file.
"""

import contextlib
import dis
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, pairwise
from types import CodeType, FunctionType, MethodType, ModuleType

import torch

from lightning_stable_opt.torch_private import members_of

# Code of these packages is judged by its name, since nearly all of it leads to a `.grad` in the end.
_TRAINING_LIBRARIES = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_stable_opt"}
# These others never touch a parameter, whatever their functions are called.
_LIBRARIES = _TRAINING_LIBRARIES | sys.stdlib_module_names | {"torchmetrics", "numpy", "lightning_utilities"}
_MOST_FUNCTIONS = 3000
_MOST_ITEMS = 64  # of a list or dictionary
_PLAIN = (str, bytes, int, float, bool, type(None))


@dataclass
class Reach:
    attributes: set[str] = field(default_factory=set)  # that it reads or writes, or names in a text
    calls: set[str] = field(default_factory=set)  # libraries' functions, and methods that were not found
    backward_calls: int = 0  # the most in any one function
    passes_false: bool = False  # the constant stands in a function that has `zero_grad`
    branches: bool = False
    raises: bool = False  # in its own body
    # It names a parameter, a layer that has some or a `state` other than the Trainer's. Or it assigns to a
    # container that it was given, in a function that has `param_groups`.
    touches_step: bool = False


def is_library(function: object) -> bool:
    """The standard library's callable objects, such as a `partial`, only pass a call on, and are not."""
    function = getattr(function, "__func__", function)
    libraries = _LIBRARIES if isinstance(function, FunctionType) else _TRAINING_LIBRARIES
    return _package_of(function) in libraries


def _package_of(function: object) -> str:
    """By where the code was written, which `functools.wraps` does not change."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__")).partition(".")[0]
    return str(type(function).__module__).partition(".")[0]


def reach_of(functions: Iterable[object], arguments: list[object]) -> Reach:
    """`arguments` are the objects that any of the functions may be given."""
    walk = _Walk(arguments)
    for function in functions:
        walk.add(function, None, named=False)
    steps = (step for function, _ in walk.pending for step in _instructions(function.__code__))
    walk.reach.raises = any(step.opname == "RAISE_VARARGS" for step in steps)
    while walk.pending and len(walk.seen) < _MOST_FUNCTIONS:
        # A proxy may fail even when asked for its class. What is missed here is still guarded as it runs.
        with contextlib.suppress(Exception):
            walk.read(*walk.pending.pop())
    return walk.reach


class _Walk:
    def __init__(self, arguments: list[object]) -> None:
        self.reach = Reach()
        self.pending: list[tuple[FunctionType, object]] = []
        self.seen: set[tuple[int, type]] = set()
        self._arguments = arguments

    def add(self, value: object, owner: object, named: bool = True) -> None:
        """Take note of something that may be called. `named` is False where only a wrapper refers to it."""
        if isinstance(value, MethodType):
            self.add(value.__func__, value.__self__, named)
        elif isinstance(value, staticmethod | classmethod):
            self.add(value.__func__, owner, named)
        elif isinstance(value, property):
            self.add(value.fget, owner, named=False)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self.add(part, owner)
        elif isinstance(value, FunctionType):
            self._add_function(value, owner, named)
        elif callable(value) and not isinstance(value, torch.nn.Module):
            for method in _look_up(value, "__init__" if isinstance(value, type) else "__call__"):
                if isinstance(method, FunctionType):
                    self._add_function(method, value, named=False)

    def _add_function(self, function: FunctionType, owner: object, named: bool) -> None:
        wrapped = getattr(function, "__wrapped__", function)
        if named and is_library(function) and _package_of(wrapped) in _TRAINING_LIBRARIES:
            self.reach.calls.add(function.__name__)
        if (key := (id(function), type(owner))) in self.seen:
            return
        self.seen.add(key)
        if not is_library(function):
            self.pending.append((function, owner))
            return
        for _, inner in _closure(function):  # a decorator's wrapper, such as no_grad's
            if isinstance(inner, FunctionType | MethodType):
                self.add(inner, owner, named=False)

    def read(self, function: FunctionType, owner: object) -> None:
        code = _Code(function, self.reach)
        known = {id(each): each for each in (owner, *self._arguments)}
        pending = [*known.values()]

        def meet(value: object, holder: object, may_call: bool) -> None:
            self.reach.touches_step |= (may_call or isinstance(value, torch.Tensor)) and _has_weights(value)
            if may_call or isinstance(value, property):
                self.add(value, holder)
            if not isinstance(value, _PLAIN) and id(value) not in known:
                known[id(value)] = value
                if not isinstance(value, torch.Tensor):
                    pending.append(value)
                    for member in _members(value):
                        meet(member, None, may_call or not isinstance(value, torch.nn.Module))

        for name, value in code.in_sight:
            meet(value, None, name in code.used_whole)
        lists_modules = any(name.endswith(("modules", "children")) for name in code.names)
        while pending:
            holder = pending.pop()
            if lists_modules and isinstance(holder, torch.nn.Module):
                for member in _members(holder):
                    meet(member, None, False)
            for name in code.names - {"param_groups"}:  # whose use is judged by the keys that are named
                # `super().__init__` in some helper's class is no call of the module's.
                for value in _look_up(holder, name) if holder is owner or not name.startswith("__") else ():
                    # `self.step += 1` does not call the optimizer's method of that name.
                    is_namesake = isinstance(value, FunctionType) and is_library(value) and "grad" not in name
                    meet(value, holder, name in (code.called if is_namesake else code.used_whole))
        self.reach.calls |= {
            name for name in code.called if not any(_look_up(each, name) for each in known.values())
        }


class _Code:
    """What stands in one function's bytecode, and in that of the functions defined within it."""

    def __init__(self, function: FunctionType, reach: Reach) -> None:
        """What can be told without looking names up is added to `reach`."""
        self._steps, self._reach = list(_instructions(function.__code__)), reach
        self.names: set[str] = set()  # of attributes
        self.called: set[str] = set()  # those that are called as methods, or imported
        self.used_whole: set[object] = {None}  # names that are used other than to get at an attribute
        self.in_sight = [*_closure(function), *((None, value) for value in function.__defaults__ or ())]
        for at, step in enumerate(self._steps):
            loads_two = "LOAD_FAST_" in step.opname and isinstance(step.argval, tuple)
            name = step.argval[-1] if loads_two else step.argval
            if not isinstance(name, str) or step.opname in ("LOAD_CONST", "LOAD_CLOSURE", "MAKE_CELL"):
                continue
            if not self._steps[(at + 1) % len(self._steps)].opname.endswith(("_ATTR", "_METHOD")):
                self.used_whole.add(name)
            if step.opname == "LOAD_GLOBAL":
                self.in_sight.append((name, function.__globals__.get(name)))
            elif step.opname == "IMPORT_NAME":
                self.in_sight += ((name, sys.modules.get(each)) for each in (name, name.partition(".")[0]))
            elif step.opname.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")):
                self._add_attribute(at)
        self._add_to(reach)

    def _add_attribute(self, at: int) -> None:
        earlier, previous, step = (self._steps[at - back] for back in (2, 1, 0))
        is_import = step.opname == "IMPORT_FROM"
        if step.argval == "grad":
            if is_import or previous.argval in ("autograd", "func"):
                return  # a function, which leaves `.grad` alone
            if step.opname == "STORE_ATTR" and earlier.opname == "LOAD_CONST" and earlier.argval is None:
                self._reach.calls.add("zero_grad")
                return
        self._reach.touches_step |= step.argval == "state" and "trainer" not in str(previous.argval)
        self.names.add(step.argval)
        if is_import or step.opname.endswith("_METHOD") or "NULL" in step.argrepr:
            self.called.add(step.argval)
            self.used_whole.add(step.argval)

    def _add_to(self, reach: Reach) -> None:
        names, operations = self.names, {step.opname for step in self._steps}
        constants = [step.argval for step in self._steps if step.opname == "LOAD_CONST"]
        reach.attributes |= names
        if self.used_whole & {"getattr", "attrgetter"} or "param_groups" in names:
            reach.attributes |= {each for each in constants if isinstance(each, str)}
        backward_calls = sum(step.argval == "backward" for step in self._steps)
        reach.backward_calls = max(reach.backward_calls, backward_calls)
        reach.touches_step |= "param_groups" in names and bool(
            names & {"update", "fill_"} or set(self._assigned_containers()) - self._own_dictionaries()
        )
        reach.branches |= any("JUMP" in name and "IF" in name for name in operations)
        reach.passes_false |= any(each is False for each in constants) and "zero_grad" in names

    def _assigned_containers(self) -> Iterator[object]:
        """For each `container[key] = value`, the container's name if it is a local variable."""
        for at in (at for at, step in enumerate(self._steps) if step.opname == "STORE_SUBSCR"):
            pushed = 0
            while pushed < 1 and at:  # back over the key
                step = self._steps[at := at - 1]
                pushed += dis.stack_effect(step.opcode, step.arg, jump=False)
            # From Python 3.13, one instruction may load two variables: the container and the key, or the
            # value and the container.
            step = self._steps[at - (pushed == 1)]
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            yield names[-1 if pushed == 1 else 0] if step.opname.startswith("LOAD_FAST") else None

    def _own_dictionaries(self) -> set[object]:
        """The local variables that are only ever given a `{}`."""
        new, others = set[object](), set[object]()
        for before, step in pairwise(self._steps):
            if step.opname.startswith("STORE_FAST"):
                names = step.argval if isinstance(step.argval, tuple) else [step.argval]
                (new if before.opname == "BUILD_MAP" else others).update(names)
        return new - others


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _closure(function: FunctionType) -> Iterator[tuple[str | None, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents


def _look_up(holder: object, name: str) -> list[object]:
    """Every definition of the name, since `super()` reaches the hidden ones. No property is run."""
    if isinstance(holder, ModuleType):
        tables: list[Mapping[str, object]] = [vars(holder)]
    else:
        tables = [vars(base) for base in (holder if isinstance(holder, type) else type(holder)).__mro__]
        if isinstance(holder, torch.nn.Module):
            tables += members_of(holder)
        elif type(holder).__dictoffset__ and not isinstance(holder, type):
            tables.append(object.__getattribute__(holder, "__dict__"))
    return [table[name] for table in tables if name in table]


def _members(value: object) -> Iterable[object]:
    if isinstance(value, torch.nn.Module):
        return {type(module): module for module in value.modules()}.values()
    # Through the built-in types, since a subclass may import or compute its items.
    if isinstance(value, dict):
        return list(islice(dict.values(value), _MOST_ITEMS))
    kind = next((kind for kind in (list, tuple, set) if isinstance(value, kind)), None)
    return list(islice(kind.__iter__(value), _MOST_ITEMS)) if kind else ()  # type: ignore[arg-type]


def _has_weights(value: object) -> bool:
    if isinstance(value, torch.nn.Module):
        return any(param.requires_grad for param in value.parameters())
    return isinstance(value, torch.nn.Parameter)
