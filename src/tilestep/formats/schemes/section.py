"""Reading a quantization_config's values. Every error gives the key's whole path."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from tilestep._core.checks import Unsupported
from tilestep.formats.schemes.scheme import Scheme


class _NotServed(Unsupported):
    """The config is well formed, but describes weights that we do not serve."""


class Section:
    """One object of the config. A null counts as missing."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values, self.path = {key: value for key, value in values.items() if value is not None}, path

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __or__(self, other: "Section") -> "Section":
        """These values with the other's on top, under the other's path."""
        return Section({**self.values, **other.values}, other.path)

    def spelling(self, *keys: str) -> str:
        """The first of these keys that is there, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def section(self, key: str) -> "Section":
        """A nested object, which is empty if it is missing."""
        if not isinstance(values := self.values.get(key, {}), Mapping) or not all(isinstance(k, str) for k in values):
            self.malformed(key, "an object")
        return Section(values, f"{self.path}{key}.")

    def sections(self, key: str) -> dict[str, "Section"]:
        """The objects inside a nested object. A null among them is an empty one."""
        outer = self.section(key)
        return {name: outer.section(name) for name in self.values.get(key, ())}

    def word(self, key: str, default: str = "") -> str:
        """A value in lower case, and 4.0 as "4". transformers' objects hold some as enums."""
        value = self.values.get(key, default)
        return str(getattr(value, "value", value)).strip().lower().removesuffix(".0")

    def choice(self, key: str, *served: str) -> str:
        """The key's word. If it is missing, it counts as the first that is served."""
        if (word := self.word(key, served[0])) not in served:
            self.refuse(key, ", ".join(served))
        return word

    def flag(self, key: str, default: bool | None = None) -> bool | None:
        if key not in self:
            return default
        if self.word(key) not in ("true", "false", "1", "0"):
            self.malformed(key, "true or false")
        return self.word(key) in ("true", "1")

    def whole(self, key: str) -> int | None:
        if key not in self:
            return None
        if not re.fullmatch(r"-?[0-9]{1,9}", self.word(key)):
            self.malformed(key, "a whole number")
        return int(self.word(key))

    def group_size(self, key: str) -> int | None:
        if (size := self.whole(key)) is not None and size < 1 and size != -1:
            self.malformed(key, "a number of inputs, or -1 for a whole row")
        return size

    def sides(self, key: str) -> tuple[int, ...] | None:
        """A block's outputs and inputs, from [128, 128] or "128x128"."""
        if (value := self.values.get(key, [])) in ([], ()):
            return None
        sides = value.split("x") if isinstance(value, str) else value
        words = [str(side).removesuffix(".0") for side in sides] if isinstance(sides, list | tuple) else []
        if len(words) != 2 or not all(re.fullmatch(r"[1-9][0-9]{0,8}", word) for word in words):
            self.malformed(key, "two sizes, such as [128, 128]")
        return tuple(map(int, words))

    def names(self, *keys: str) -> list[str]:
        """The strings under all of these keys. Each holds one string, a list of them, or a list of lists."""
        names = []
        for key in keys:
            for row in _as_list(self.values.get(key, [])):
                if not all(isinstance(name, str) for name in _as_list(row)):
                    self.malformed(key, "a list of module names")
                names += _as_list(row)
        return [name for name in names if name]

    def regex(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise Unsupported(
                f"quantization_config has the pattern {pattern!r} in {self.path}{key}, "
                f"which is no regular expression: {error}"
            ) from error

    def malformed(self, key: str, expected: str) -> NoReturn:
        raise Unsupported(f"quantization_config has {self._describe(key)}; expected {expected}")

    def refuse(self, key: str, served: str, shown: str | None = None) -> NoReturn:
        raise _NotServed(
            f"quantization_config has {self._describe(key, shown)}, which is not served; we serve {served}"
        )

    def _describe(self, key: str, shown: str | None = None) -> str:
        if key not in self:
            return f"no {self.path}{key}"
        text = repr(shown or getattr(self.values[key], "value", self.values[key]))
        return f"the {self.path}{key} {text[:80]}{'...' * (len(text) > 80)}"


def or_refusal(read: Callable[..., Scheme], *arguments: Any) -> Scheme:
    """What `read` gives. A scheme that we do not serve becomes an error only for the modules that have it."""
    try:
        return read(*arguments)
    except _NotServed as error:
        return Scheme(refusal=str(error))


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
