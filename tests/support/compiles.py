"""Seeing which kernels a test compiles."""

from contextlib import contextmanager
from unittest import mock

from tilestep._runtime import compiler


@contextmanager
def watch_compiles():
    """Collect the kernels that are compiled, or read from Triton's disk cache, inside the block."""
    build, seen = compiler._build, []

    def build_and_collect(*arguments):
        binary = build(*arguments)
        seen.append(binary)
        return binary

    with mock.patch.object(compiler, "_build", build_and_collect):
        yield seen
