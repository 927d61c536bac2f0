"""Writing the few lines of Python that a plan runs at each call. Straight-line code is the cheapest for the host."""

import linecache
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from tilestep._core.sizes import Size


class Function:
    """The source of one function, built a line at a time."""

    def __init__(self, name: str, parameters: str) -> None:
        self._name, self._lines = name, [f"def {name}({parameters}):"]
        self._locals: dict[str, str] = {}
        self._globals: dict[str, Any] = {}

    def add(self, line: str) -> None:
        self._lines.append(f"    {line}")

    def local(self, source: str) -> str:
        """A variable that holds the value of `source`, which is computed only once."""
        if source not in self._locals:
            self._locals[source] = f"local{len(self._locals)}"
            self.add(f"{self._locals[source]} = {source}")
        return self._locals[source]

    def expression(self, value: Any) -> str:
        """Source text for `value`. A `Size` is computed once, into a local variable, on the lines before its use."""
        if isinstance(value, Size):
            return self.local(value.template.format(*map(self.expression, value.operands)))
        if value is None or type(value) in (int, bool):
            return repr(value)
        name = f"constant{len(self._globals)}"
        self._globals[name] = value
        return name

    def in_place(self, value: Any) -> str:
        """Source text that computes `value` where it stands, for a branch that is seldom taken."""
        if not isinstance(value, Size):
            return self.expression(value)
        source = value.template.format(*map(self.in_place, value.operands))
        return self._locals.get(source, f"({source})")

    def compile(self) -> Callable[..., Any]:
        """Return the function, and put its source in `linecache` so that tracebacks show its lines."""
        source = "\n".join(self._lines) + "\n"
        # Equal sources share an entry, so planning the same calls again does not grow the cache.
        filename = f"<tilestep {self._name} {sha256(source.encode()).hexdigest()[:12]}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec"), self._globals)
        return self._globals[self._name]
