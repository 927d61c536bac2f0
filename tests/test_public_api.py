"""The public names, signatures and flags are a promise. `public_api.txt` may gain lines and optional arguments only."""

import inspect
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
        yield name + signature(value)
        for member in sorted(vars(value)):
            if member == "__call__" or not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member))


def public_api():
    for module in (tilestep, transformers, vllm):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield f"$ tilestep {name} " + " ".join(flag for p in command.params for flag in (*p.opts, *p.secondary_opts))


def test_the_public_api_is_as_promised():
    assert list(public_api()) == (ROOT / "tests" / "public_api.txt").read_text().splitlines()
