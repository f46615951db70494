"""Describe what programs may depend on, a line a fact: `python tests/support/public_api.py > tests/public_api.txt`."""

import dataclasses
import dis
import enum
import importlib.util
import inspect
import pkgutil
import re
import sys

import shardkeep
from shardkeep._cli import app
from shardkeep._lazy import cached_property

#: Integrations whose libraries need a recent torch, and so are absent from some environments of `make compat`.
NOT_INSTALLED = [name for name in ("torchtitan", "torchft") if importlib.util.find_spec(name) is None]
#: Reports and handles. Programs may import them and read them, but their constructors are not public.
_RETURNED = {
    "Change",
    "CheckpointInfo",
    "ConvertReport",
    "DiffReport",
    "EntryInfo",
    "FollowedStep",
    "LoadReport",
    "NonFinite",
    "PartInfo",
    "PendingSave",
    "SaveMetrics",
    "SaveReport",
    "StripReport",
    "VerifyReport",
}
_DUNDERS = {"__init__", "__call__", "__enter__", "__exit__", "__iter__", "__len__", "__getitem__", "__bool__"}


def describe():
    surface = _Surface()
    for module in _public_modules(shardkeep):
        surface.add_module(module)
    surface.add_mentioned()
    return sorted({*surface.lines, *_command("shardkeep", app.build())})


def _public_modules(package):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", ())):
        if not found.name.startswith("_") and found.name not in NOT_INSTALLED:
            yield from _public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def _is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "shardkeep"


def _is_nameable(base):
    is_hidden = _is_ours(base) and "._" in base.__module__ and base.__name__ not in shardkeep.__all__
    return not (is_hidden or base is object or base.__name__.startswith("_"))


class _Surface:
    def __init__(self):
        self.lines, self._names, self._mentioned = [], {}, []

    def add_module(self, module):
        self.lines.append(module.__name__)
        defined = [name for name, each in vars(module).items() if getattr(each, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", defined):
            if module is shardkeep and name in _RETURNED:
                self.lines.append(f"shardkeep.{name} is <{name}>")
                self._mentioned.append(getattr(module, name))
            elif not name.startswith("_") and not inspect.ismodule(thing := getattr(module, name)):
                self._add(f"{module.__name__}.{name}", thing)

    def add_mentioned(self):
        """The fields of a class that a public name returns are public, wherever the class lives."""
        for cls in self._mentioned:
            if cls not in self._names and not cls.__name__.startswith("_"):
                self._add(f"<{cls.__name__}>", cls)

    def _add(self, name, thing):
        if not (_is_ours(thing) and (inspect.isclass(thing) or inspect.isfunction(thing))):
            self.lines.append(name)
        elif self._names.setdefault(thing, name) != name:
            self.lines.append(f"{name} is {self._names[thing]}")
        elif inspect.isclass(thing):
            self._add_class(name, thing)
        else:
            self._add_function(name, thing)

    def _add_class(self, name, cls):
        bases = [base.__name__ for base in cls.__bases__ if _is_nameable(base)]
        self.lines.append(f"{name}: class({', '.join(bases)})")
        if issubclass(cls, enum.Enum):
            self.lines += [f"{name}.{member.name} = {member.value!r}" for member in cls]
            return
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        for field in fields:
            self._note(field.type, cls)
        members = {key: value for base in reversed(cls.__mro__) if _is_ours(base) for key, value in vars(base).items()}
        steps = dis.get_instructions(members["__init__"]) if "__init__" in members else ()
        attributes = [field.name for field in fields] + [step.argval for step in steps if step.opname == "STORE_ATTR"]
        self.lines += [f"{name}.{attribute}" for attribute in attributes if not attribute.startswith("_")]
        for key, member in members.items():
            member = getattr(member, "__func__", member)
            if (key.startswith("_") and key not in _DUNDERS) or (key == "__init__" and name.startswith("<")):
                continue
            if key not in _DUNDERS and any(key in vars(base) for base in cls.__mro__ if not _is_ours(base)):
                continue  # another library's hook, which changes when that library does
            if inspect.isfunction(member):
                self._add_function(f"{name}.{key}", member)
            elif isinstance(member, property | cached_property):
                self.lines.append(f"{name}.{key}")

    def _add_function(self, name, function):
        signature = inspect.signature(function)
        for annotation in (signature.return_annotation, *(each.annotation for each in signature.parameters.values())):
            self._note(annotation, function)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        options = [each for each in bare if each.kind is each.KEYWORD_ONLY]
        shown = str(inspect.Signature([each for each in bare if each not in options]))
        self.lines += [re.sub(r" at 0x\w+", "", line) for line in (name + shown, *(f"{name}(*, {o})" for o in options))]

    def _note(self, annotation, owner):
        scope = vars(sys.modules[owner.__module__])
        found = (scope.get(word) for word in re.findall(r"\w+", str(annotation)))
        self._mentioned += [each for each in found if inspect.isclass(each) and _is_ours(each)]


def _command(name, command):
    shown = [each for each in command.params if not getattr(each, "hidden", False)]
    arguments = [each for each in shown if each.param_type_name == "argument"]
    yield " ".join(["$", name, *(each.name.upper() + "..." * (each.nargs < 0) for each in arguments)])
    for option in shown:
        for flag in [*option.opts, *option.secondary_opts] if option not in arguments else ():
            default = "" if option.default is None else f"={getattr(option.default, 'value', option.default)}"
            yield f"$ {name} {flag}" + ("" if option.is_flag else f" VALUE{default}")
    for word, below in getattr(command, "commands", {}).items():
        if not below.hidden:
            yield from _command(f"{name} {word}", below)


if __name__ == "__main__":
    print("\n".join(describe()))
