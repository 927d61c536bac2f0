"""What the `layer` part needs to know of a model family."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tilestep.integrations.common.decoder import DecoderSpec
from tilestep.integrations.common.symbols import Symbol


class Family(NamedTuple):
    """Each function takes one of the family's decoder layers."""

    decoders: Mapping[Symbol, bool]  # Its classes of decoder layer, and whether torch.compile traces each.
    spec: DecoderSpec | None  # With none, the layer's forward stays vLLM's, and we serve its mixer's projections.
    obstacle: Callable[[Any], str | None]  # An option of the family's that `spec` does not follow.
    has_experts: Callable[[Any], bool]
    # A module of the layer that vLLM's table of layers holds, and its name there. Our torch op finds the layer by it.
    registered: Callable[[Any], tuple[Any, str]] | None = None
