"""List the public interface as the code has it. With --write, put that into docs/interface.md."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import re
import sys
import textwrap
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import robowb
from robowb import cli, reporting
from robowb.base.settings import Settings
from robowb.engine.method import declared_fields
from robowb.engine.options import Options
from robowb.jobs.notebooks import Notebook, every_shipped, open_notebook, shipped

PAGE = Path(__file__).resolve().parent.parent / "docs/interface.md"
MARK = "<!-- What follows is written by scripts/interface.py. -->\n"
# Only robowb makes these, so their constructors are not public.
RETURNED = {
    "Actor",
    "ChunkPolicy",
    "Codes",
    "Comparison",
    "Demonstrations",
    "Episodes",
    "Evaluation",
    "LeWM",
    "Policy",
    "Rollouts",
    "Similar",
    "SkillPolicy",
    "Stages",
    "Step",
    "Stream",
    "TransitionEncoder",
}
# These have no underscore only because several of robowb's modules share them.
INTERNAL = {
    "Augment": {"extra_repr", "forward"},
    "Episodes": {"record"},
    "LeWM": {"blocks", "collapsed", "cost", "embed", "forward", "pixel_deviation", "pixel_mean"},
    "Normalizer": {"is_corrected"},
    "Policy": {"forward"},
    "Pretrain": {"among", "augments", "reach"},
    "SkillPolicy": {"head", "likeliest", "observer", "shares"},
    "Step": {"events"},
    "TransitionEncoder": {"forward", "taught"},
    "Vocabulary": {"learn", "spans", "targets"},
}


def signature(function: Any) -> str:
    """What a caller can rely on: the arguments' names, order and defaults."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"<[^<>]*(<[^<>]*>[^<>]*)?>", "...", text)


def _key(cls: type) -> str:
    """A class's name in the tables above, where `Policy` is the VLA's."""
    return "robowb.Policy" if cls is robowb.Policy else cls.__name__


def members(cls: type) -> Iterator[str]:
    """What robowb's classes give a class. A method's hooks are listed once, under their base."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("robowb.")]
    hooks = []
    if cls is not robowb.Method and robowb.Method in ours:
        hooks += [*dir(robowb.Method), "facts", "policy_spec", "run_seed"]
    if cls is not robowb.PresetMethod and robowb.PresetMethod in ours:
        hooks += [name for name in vars(robowb.PresetMethod) if name != "resolve"]
    fields = declared_fields(cls) if hooks else {}
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    for name in sorted(names - {*hooks, *fields, *INTERNAL.get(_key(cls), ())}):
        if name[0] != "_":
            member = getattr(cls, name, None)
            is_called = inspect.isfunction(member) or inspect.ismethod(member)
            yield f"    .{name}{signature(member) if is_called else ''}"


def describe(name: str, thing: Any) -> Iterator[str]:
    if not isinstance(thing, type):
        yield name + signature(thing)
    elif issubclass(thing, BaseException):
        base = next(base for base in thing.__mro__ if base.__module__ == "builtins")
        yield f"{name}, a kind of {base.__name__}"
    elif issubclass(thing, robowb.Method) and (fields := declared_fields(thing)):
        yield f"{name}({', '.join(f'{field}={getattr(thing, field)!r}' for field in fields)})"
        yield f"    presets: {', '.join(thing.presets)}"
        yield from members(thing)
    else:
        yield name + ("" if _key(thing) in RETURNED else signature(thing))
        yield from members(thing)


def used_by(notebook: Notebook) -> Iterator[tuple[str, str]]:
    """The modules of robowb that a notebook takes names from, with those names."""
    nodes = list(ast.walk(ast.parse("\n".join(notebook.sources("code")))))
    modules = {"robowb": "robowb"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (home := node.module or "").startswith("robowb"):
            for name in (alias.name for alias in node.names):
                if isinstance(getattr(__import__(home, fromlist=[name]), name), types.ModuleType):
                    modules[name] = f"{home}.{name}"
                else:
                    yield home, name
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(name), attribute) if name in modules:
                yield modules[name], attribute


def public_names() -> dict[str, list[str]]:
    """By module. A copy of a shipped notebook must keep working, so what those use is public."""
    packages = ["robowb", *(f"robowb.methods.{name}" for name in shipped("train"))]
    found = {name: set(dir(importlib.import_module(name))) for name in packages}
    found["robowb.reporting"] = set(reporting.__all__)
    for path in every_shipped().values():
        for module, name in used_by(open_notebook(path)):
            found.setdefault(module, set()).add(name)
    return {module: sorted(found[module]) for module in sorted(found)}


def commands(parser: argparse.ArgumentParser) -> Iterator[str]:
    words = [parser.prog]
    below = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            below = list(action.choices.values())
        elif action.dest != "help":
            words.append("/".join(action.option_strings) or str(action.metavar))
    yield " ".join(words)
    for command in below:
        yield from commands(command)


def sections() -> Iterator[tuple[str, list[str]]]:
    for module, names in public_names().items():
        things = {name: getattr(importlib.import_module(module), name) for name in names}
        yield f"`{module}`", [line for item in things.items() for line in describe(*item)]
    options = (f"{field.name}={field.default!r}" for field in dataclasses.fields(Options))
    yield "Options of `fit`", [", ".join(options)]
    yield "Commands", list(commands(cli._parser()[0]))
    yield "Settings", [", ".join(field.name for field in dataclasses.fields(Settings))]
    parameters = {name: open_notebook(name).parameters for name in every_shipped()}
    yield "Notebooks' parameters", [f"{name}: {', '.join(own)}" for name, own in parameters.items()]


def listing() -> str:
    """The part of the page below its mark."""
    text = ""
    for title, lines in sections():
        wrapped = (textwrap.fill(line, 110, subsequent_indent=" " * 8) for line in lines)
        text += f"\n## {title}\n\n```text\n" + "\n".join(wrapped) + "\n```\n"
    return text


if __name__ == "__main__":
    if "--write" in sys.argv:
        PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + listing())
    else:
        print(listing())
