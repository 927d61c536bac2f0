"""The public names, signatures and flags are a promise, and `public_api.txt` has a line for each.

Replace a line only with one that keeps it. The first test fails for any other change, so run it before you edit.
"""

import ast
import inspect
import re
from dataclasses import fields
from enum import Enum

import pytest
import typer
from helpers import ROOT

import tilestep
from tilestep.cli import app
from tilestep.integrations import transformers, vllm


def signature(function):
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
    elif issubclass(value, Exception):
        yield f"{name}: {value.__base__.__name__}"
    elif issubclass(value, Enum):
        yield f"{name}: {', '.join(value.__members__)}"
    else:
        if value is transformers.Patch:  # Users are handed one, and never build it.
            yield from (f"{name}.{field.name}" for field in fields(value) if not field.name.startswith("_"))
        else:
            yield name + signature(value)
        for member in sorted(vars(value)):
            if member == "__call__" or not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member))


def public_api():
    for module in (tilestep, transformers, vllm):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        flags = (flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts))
        yield " ".join(filter(None, ("$ tilestep", name, *flags)))
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    yield from (f"${name}" for name in sorted(set(re.findall(r'"((?:TILESTEP|VLLM_ASCEND)_[A-Z0-9_]+)"', source))))


def parameters_of(line):
    """A signature's positional parameters in order, and its keyword-only ones, each as (name, default)."""
    given = ast.parse(f"def function{line[line.index('(') :]}: ...").body[0].args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    return [
        [(name.arg, default and ast.unparse(default)) for name, default in zip(*kind, strict=True)]
        for kind in ((given.args, defaults), (given.kwonlyargs, given.kw_defaults))
    ]


def keeps(current, promised):
    """Whether whatever was written against the line `promised` still works with `current`."""
    if promised.startswith("$ tilestep"):
        old, new = promised.split(), current.split()
        return old[:3] == new[:3] and set(old) <= set(new)
    if "(" not in promised or not current.startswith(promised[: promised.index("(") + 1]):
        return current == promised
    (old_positional, old_keywords), (positional, keywords) = parameters_of(promised), parameters_of(current)
    added = {*positional, *keywords} - {*old_positional, *old_keywords}
    in_order = len(positional) >= len(old_positional) and all(
        new == old or (new[0], None) == old for new, old in zip(positional, old_positional, strict=False)
    )  # A parameter that was required may gain a default.
    return in_order and set(old_keywords) <= {*positional, *keywords} and all(default for _, default in added)


PROMISES = (ROOT / "tests" / "public_api.txt").read_text().splitlines()


def test_every_promise_is_kept():
    current = list(public_api())
    assert [promised for promised in PROMISES if not any(keeps(line, promised) for line in current)] == []


def test_everything_public_is_promised():
    assert [line for line in public_api() if line not in PROMISES] == []


@pytest.mark.parametrize(
    ("current", "kept"),
    [
        ("f(a, b=1, d=3, *, e=4, c=2)", True),
        ("f(a=0, b=1, *, c=2)", True),
        ("f(a, b, *, c=2)", False),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(a, b=0, *, c=2)", False),
        ("f(a, b=1, *, c=2, e)", False),
        ("f(a, b=1)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_only_new_optional_arguments_keep_a_promise(current, kept):
    assert keeps(current, "f(a, b=1, *, c=2)") == kept
