"""The schemes that a checkpoint's config gives a layer's experts.

An engine picks one method for all of a layer's experts, and may pass over the rules for single projections. So the
policy also asks the config, by the rules of the library that wrote it.
"""

from collections.abc import Callable, Iterator
from itertools import product

from tilestep.formats.schemes import Quantization, Scheme, read_quantization
from tilestep.integrations.common.layers import ExpertsLayer

_PROJECTIONS = (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"))


def first_objection(layer: ExpertsLayer, objection: Callable[[Scheme], str | None]) -> str | None:
    """The first `objection` to a scheme of one of the layer's projections. A bad config raises Unsupported."""
    if layer.format.name == "float" or not layer.quantization_config:
        return None
    quantization = read_quantization(layer.quantization_config)
    objections = {scheme: objection(scheme) for scheme in quantization.schemes()}
    if not any(objections.values()):  # This is usual, and spares matching thousands of names.
        return None
    return next(filter(None, map(objections.get, _schemes_of(layer, quantization))), None)


def _schemes_of(layer: ExpertsLayer, quantization: Quantization) -> Iterator[Scheme]:
    for expert, projections in product(range(layer.num_experts), _PROJECTIONS):
        names = [f"{prefix}.{expert}.{projection}" for prefix, projection in product(layer.prefixes, projections)]
        named = [rule.scheme for rule in map(quantization.rule_of, names) if rule is not None and rule.by_name]
        yield from named or [quantization.scheme_of(names[0])]
