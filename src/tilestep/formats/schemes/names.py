"""The ways in which configs name modules. Each function that takes patterns gives a test of a module's full name."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping

from tilestep.formats.schemes.scheme import UNQUANTIZED, Rule, Scheme
from tilestep.formats.schemes.section import Section

Matcher = Callable[[str], object]
_EXPERTS = re.compile(r"((?:.*\.)?experts)(?:\..*)?")


def experts_of(module: str) -> str | None:
    """The name of the routed experts that a module belongs to, if it does: "mlp.experts" for "mlp.experts.3.w1"."""
    return match[1] if (match := _EXPERTS.fullmatch(module)) else None


def lineage(module: str) -> list[str]:
    """The module and then those that hold it: "a.b.c", "a.b" and "a"."""
    words = module.split(".")
    return [".".join(words[:count]) for count in range(len(words), 0, -1)]


def within(names: Iterable[str]) -> Matcher:
    """Whether a name is a run of the module's words: "mlp.gate" is within "3.mlp.gate", but not "3.mlp.gate_proj"."""
    wanted = {name.strip(".") for name in names}

    def matches(module: str) -> bool:
        words = module.split(".")
        return any(not wanted.isdisjoint(lineage(".".join(words[first:]))) for first in range(len(words)))

    return matches


def ends_with(names: Iterable[str]) -> Matcher:
    wanted = set(names)
    return lambda module: any(module[dot.end() :] in wanted for dot in re.finditer(r"\.", module))


def globs(patterns: Iterable[str]) -> Matcher:
    """Whether a shell pattern, such as "model.layers.3.*", matches the module or one that holds it."""
    plain = set(patterns)
    wild = [fnmatch.translate(pattern) for pattern in plain if re.search(r"[*?\[]", pattern)]
    regexes = [re.compile(each) for each in wild]
    return lambda module: any(name in plain or any(r.match(name) for r in regexes) for name in lineage(module))


def listed_modules(schemes: Mapping[str, Scheme]) -> list[Rule]:
    """Rules for modules that are listed by name. One that is not listed takes the entry of a module that holds it."""

    def rule(scheme: Scheme) -> Rule:
        return Rule(lambda module: next(filter(None, map(schemes.get, lineage(module))), None) == scheme, scheme)

    return [rule(scheme) for scheme in dict.fromkeys(schemes.values())]


def not_converted(config: Section, parts: Callable[[list[str]], Matcher] = within) -> list[Rule]:
    """The modules that are left in floats, under transformers' key or vLLM's.

    An entry is a part of a name or, as transformers reads it, a regular expression for the name's first words.
    `parts` says where in the name such a part may stand.
    """
    names, regexes = config.names("modules_to_not_convert", "ignored_layers"), []
    for name in names:
        if not re.fullmatch(r"[\w.]+", name):
            try:
                regexes.append(re.compile(rf"(?:{name})(?:(?<=\.)|\.|$)"))
            except re.error:  # Such as "*.mlp.gate", which the engines that accept it read as a shell pattern.
                regexes.append(re.compile(fnmatch.translate(name)))
    plain = parts(names)
    return [Rule(lambda module: plain(module) or any(r.match(module) for r in regexes), UNQUANTIZED)] if names else []
