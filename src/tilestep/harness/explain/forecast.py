"""Going through a config's layers, and asking the plugin's own policy about each."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tilestep._core.files import FileError
from tilestep.harness.explain.describe import Describer
from tilestep.harness.explain.families import family_of
from tilestep.harness.explain.flags import Flags
from tilestep.harness.models.config import Config
from tilestep.harness.models.experts import read_experts, sparse_layers
from tilestep.harness.models.formats import expert_modules
from tilestep.harness.models.mixers import Mixers, cached_layers, delta_layers, indexer_caches, layer_count, read_mixers
from tilestep.integrations.common.layers import ConvLayer, Layer
from tilestep.integrations.common.policy import Card, Policy
from tilestep.integrations.common.sites import PROJECTIONS
from tilestep.integrations.common.summary import layer_entry
from tilestep.integrations.common.tally import Tally
from tilestep.integrations.vllm.settings import Settings

FORECAST_PARTS = ("conv", "slots", "moe", "gdn", "layer", "draft")  # The others depend on the engine as it is built.
_T = TypeVar("_T")
_L = TypeVar("_L", bound=Layer)


class Forecast:
    """`counts` has the entries that a worker has after loading. With pipeline stages, it is the sum of theirs."""

    def __init__(self, config: Config, card: Card, flags: Flags, settings: Settings) -> None:
        settings = replace(settings, parts=tuple(part for part in settings.parts if part in FORECAST_PARTS))
        self.config, self.card, self.flags, self.settings = config, card, flags, settings
        self.mixers = _read(read_mixers, config, lambda why: Mixers(None, True, f"the conv, since {why}"))
        self.experts, self.experts_left_out = _read(
            read_experts, config, lambda why: (None, f"the experts, since {why}")
        )
        self.served_formats: Counter[str] = Counter()  # How many layers' experts or dense MLPs we serve in each.
        self.has_4_bit_projections = False
        self.drafter_layers = config.number("mtp_num_hidden_layers", "num_nextn_predict_layers", default=0, least=0)
        self._policy = Policy(
            engine="vLLM", card=card, backend=settings.backend, force=settings.backend is not None,
            force_w8a8=settings.force_w8a8, batch_invariant=_if_set("VLLM_BATCH_INVARIANT"),
            strict_scheme=_if_set("VLLM_STRICT_QUANT_SCHEME"),
        )  # fmt: skip
        self._describe, self._tally = Describer(config, self._policy, flags, bool(settings.fused_mode)), Tally("vLLM")
        self._tally.watch(*map(layer_entry, settings.parts))
        self._count_model()
        if flags.speculative_config and flags.speculative_config.is_mtp:
            self._count_drafter()
        self.counts = self._tally.snapshot()

    @property
    def faults(self) -> list[str]:
        return list(self._describe.faults())

    def served(self, entry: str) -> int:
        return self._tally.served[entry]

    def _ask(self, part: str, entry: str, describe: Callable[[], _L]) -> _L | None:
        """Count one layer if its part is on, and return its description if we would serve it."""

        def take() -> _L:
            self._policy.require(layer := describe())
            return layer

        return self._tally.attempt(entry, take) if part in self.settings.parts else None

    def _count_model(self) -> None:
        config, heads = self.config, self.mixers.heads
        sparse = sparse_layers(config) if self.experts else []
        experts = dict(zip(sparse, expert_modules(config, self._describe.weights.quantization, sparse), strict=True))
        delta, convs = delta_layers(config), self.mixers.convs.layers if self.mixers.convs else 0
        for number in range(layer_count(config)):
            mixer = None if number in delta else "self_attn"
            if heads and number in delta and self._ask("gdn", "gdn_layers", partial(self._describe.mixer, heads)):
                mixer, convs = "linear_attn", convs - 1
            self._count_layer(f"model.layers.{number}", mixer, experts.get(number))
        for _ in range(convs):
            self._ask("conv", "conv_layers", ConvLayer)
        for _ in range(cached_layers(config)):
            self._ask("slots", "slot_layers", Layer)

    def _count_drafter(self) -> None:
        """A family whose configs do not count their drafter's layers has one."""
        is_qwen = self.config.family.startswith("qwen")
        for number in range(min(max(self.drafter_layers, 1), layer_count(self.config))):
            name = f"mtp.layers.{number}" if is_qwen else f"model.layers.{layer_count(self.config) + number}"
            experts = [f"{name}.mlp.experts.0.{each}_proj" for each in ("gate", "up", "down")]
            self._count_layer(name, "self_attn", experts if self.experts else None)
            for _ in range(1 + indexer_caches(self.config)):
                self._ask("slots", "slot_layers", Layer)
        self._ask("draft", "draft_heads", self._describe.draft_head)

    def _count_layer(self, name: str, mixer: str | None, experts: list[str] | None) -> None:
        """`mixer` is None for a delta rule that stays with vLLM, which then keeps its projections too."""
        describe, family = self._describe, self._describe.family
        sizes = self.experts
        if experts and sizes and (taken := self._ask("moe", "moe_layers", partial(describe.experts, sizes, experts))):
            self.served_formats[taken.format.name] += 1
            if family_of(self.config):
                self._ask("moe", "moe_blocks", partial(describe.block, experts[0].rpartition(".experts.")[0]))
        # On ROCm, vLLM has other classes for the families that it does not compile.
        is_known = family.delta_inputs and (family.is_compiled or self.card.platform != "rocm")
        if not (is_known and self._ask("layer", "decoder_layers", partial(describe.decoder, bool(experts)))):
            return
        of_mixers = {"self_attn": [["q_proj"], ["o_proj"]], "linear_attn": [[*family.delta_inputs], ["out_proj"]]}
        sites = [[f"{name}.{mixer}.{projection}" for projection in site] for site in of_mixers.get(mixer or "", ())]
        sites += [] if experts else [[f"{name}.mlp.gate_proj"], [f"{name}.mlp.down_proj"]]
        for site in sites:
            for _ in site:
                if format := self._tally.attempt(PROJECTIONS, partial(describe.require_projections, site)):
                    self.has_4_bit_projections |= format.packed
                    if site[0].endswith("down_proj"):
                        self.served_formats[format.name] += 1


def _read(reader: Callable[[Config], _T], config: Config, left_out: Callable[[str], _T]) -> _T:
    """A family that we do not know may have keys of its own, so there the fault need not be the file's."""
    try:
        return reader(config)
    except FileError as error:
        if family_of(config):
            raise
        return left_out(f"we cannot read this family's layers ({error})")


def _if_set(variable: str) -> str | None:
    return variable if os.environ.get(variable, "0").strip() not in ("", "0") else None
