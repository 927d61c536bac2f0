"""The public names, signatures and flags are a promise. `public_api.txt` may gain lines and optional arguments only."""

import inspect
import re
from dataclasses import fields
from enum import Enum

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


def test_the_public_api_is_as_promised():
    assert list(public_api()) == (ROOT / "tests" / "public_api.txt").read_text().splitlines()
