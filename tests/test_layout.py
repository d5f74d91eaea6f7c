"""A user can write a method like the shipped ones, and finds the same notebooks in each."""

import ast
import importlib

import pytest
from commands import ROOT

from robowb.jobs.notebooks import shipped

each_method = pytest.mark.parametrize("name", shipped("train"))


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def private_names(folder):
    """The private names that a package gives to its own things, and those that it takes."""
    own, taken = set(), set()
    for node in (n for f in folder.rglob("*.py") for n in ast.walk(ast.parse(f.read_text()))):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                own.add(name)
            case ast.Attribute(_, name) | ast.alias(name):
                taken.add(name)
    return set(filter(is_private, own)), set(filter(is_private, taken))


@each_method
def test_a_method_takes_no_private_name_of_another_package(name):
    own, taken = private_names(ROOT / "robowb/methods" / name)
    of_named_tuples = {"_asdict", "_fields"}
    of_torch = {"_forward_hooks", "_forward_pre_hooks", "_modules", "_pytree"}
    assert taken - own - of_named_tuples - of_torch == set()


@each_method
def test_a_method_overrides_no_private_member_of_another_package(name):
    package = f"robowb.methods.{name}"
    files = (ROOT / "robowb/methods" / name).glob("[!_]*.py")
    modules = [importlib.import_module(f"{package}.{file.stem}") for file in files]
    classes = {c for m in modules for c in vars(m).values() if isinstance(c, type)}
    overridden = [
        f"{cls.__name__}.{member}"
        for cls in classes
        for base in cls.__mro__
        if cls.__module__.startswith(package) and base.__module__.startswith("robowb.")
        if not base.__module__.startswith(package)
        for member in filter(is_private, vars(cls).keys() & vars(base).keys())
    ]
    assert classes and overridden == []


@each_method
def test_each_method_has_the_same_few_notebooks(name):
    found = {path.stem for path in (ROOT / "nbs/methods" / name).glob("*.ipynb")}
    assert found >= {"public", "data", "model", "method", "evaluate", "plots", "tables"}
