"""Going through a config's layers, and asking the plugin's own policy and table of flags about each."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import torch

from tilestep._core.checks import Unsupported
from tilestep.harness.explain.describe import divided
from tilestep.harness.explain.families import family_of
from tilestep.harness.explain.gains import Case, Gain, describe_gain, nearest_gain
from tilestep.harness.explain.report import card_name
from tilestep.harness.explain.sglang.flags import NOT_FOLLOWED
from tilestep.harness.explain.sglang.weights import SglangWeights
from tilestep.harness.models.config import Config
from tilestep.harness.models.experts import ExpertSizes, read_experts
from tilestep.harness.models.mixers import delta_layers, layer_count, read_mixers
from tilestep.integrations.common import layers
from tilestep.integrations.common.policy import Card
from tilestep.integrations.common.sites import PROJECTIONS
from tilestep.integrations.common.summary import describe_parts, layer_entry, serves_nothing, shares_of
from tilestep.integrations.common.tally import Tally
from tilestep.integrations.sglang import obstacles
from tilestep.integrations.sglang.scope import policy_on, read_settings
from tilestep.integrations.vllm.describe import names_in_a_checkpoint
from tilestep.recurrent.gated_delta.heads import Heads

_DRAFTERS = ("NEXTN", "EAGLE")  # With no model of its own, either runs the checkpoint's MTP layer.


class SglangForecast:
    """`counts` has the entries that a scheduler has after loading, if every self-check passes."""

    def __init__(self, config: Config, card: Card, flags: Any) -> None:
        self._config, self._card, self._flags, self._settings = config, card, flags, read_settings(even_if_off=True)
        self._weights, self._tally = SglangWeights(config, card, flags), Tally("SGLang")
        self._policy = policy_on(card, self._settings.backend, flags)
        if flags.moe_runner_backend in (None, "auto"):
            flags.moe_runner_backend = self._weights.default_kernel
        self._tally.watch(*map(layer_entry, self._settings.parts))
        self._served_formats: Counter[str] = Counter()
        self._inputs = family.delta_inputs if (family := family_of(config)) else ()
        if self._inputs:
            self._count_model()
        self.counts = self._tally.snapshot()

    def _count_model(self) -> None:
        config, (experts, _) = self._config, read_experts(self._config)
        delta = delta_layers(config)
        for number in range(layer_count(config)):
            self._count_layer(f"model.layers.{number}", number in delta, experts)
        if str(self._flags.speculative_algorithm).upper() in _DRAFTERS:
            self._count_layer("mtp.layers.0", False, experts)

    def _count_layer(self, name: str, is_delta: bool, experts: ExpertSizes | None) -> None:
        if experts and self._ask("moe", "moe_layers", partial(self._experts, f"{name}.mlp.experts", experts)):
            self._served_formats[self._weights.routed(f"{name}.mlp.experts.0.gate_proj").name] += 1
            self._ask("moe", "moe_blocks", partial(self._block, f"{name}.mlp.shared_expert", experts))
        if is_delta:
            self._ask("gdn", "gdn_layers", self._mixer)
        if not self._ask("layer", "decoder_layers", partial(layers.DecoderLayer, has_experts=bool(experts))):
            return
        sites = [["self_attn.q_proj"], ["self_attn.o_proj"]]
        if is_delta:
            sites = [[f"linear_attn.{projection}" for projection in self._inputs], ["linear_attn.out_proj"]]
        for site in sites if experts else [*sites, ["mlp.gate_proj"], ["mlp.down_proj"]]:
            for _ in site:  # The projections of one input are served together or not at all.
                self._tally.attempt(PROJECTIONS, partial(self._formats, name, site, "a projection"))

    def _ask(self, part: str, entry: str, describe: Callable[[], layers.Layer]) -> bool:
        """Count one layer if its part is on, and say whether we would serve it."""

        def take() -> bool:
            self._require_flags(part)
            self._policy.require(describe())
            return True

        return part in self._settings.parts and bool(self._tally.attempt(entry, take))

    def _require_flags(self, part: str) -> None:
        if reason := obstacles.of_flags(self._flags, part) if self._card.platform == "cuda" else obstacles.OTHER_DEVICE:
            raise Unsupported(reason)

    def _formats(self, holder: str, modules: list[str], what: str) -> list[Any]:
        return [self._weights.linear(f"{holder}.{module}", what) for module in modules]

    def _fuses(self, sizes: ExpertSizes) -> bool:
        """Whether SGLang makes the shared expert one more of the routed ones."""
        is_alike = self._config.values.get("shared_expert_intermediate_size") == sizes.intermediate
        return self._config.family == "qwen3_next" and is_alike and not self._flags.disable_shared_experts_fusion

    def _experts(self, prefix: str, sizes: ExpertSizes) -> layers.ExpertsLayer:
        format, fused = self._weights.routed(f"{prefix}.0.gate_proj"), self._fuses(sizes)
        count = sizes.experts + fused
        if format.packed:
            self._require_flags(obstacles.PACKED)
        dtype = self._flags.dtype if self._flags.dtype not in (None, "auto") else self._config.values.get("dtype")
        return layers.ExpertsLayer(
            format=format, dtype=torch.float16 if dtype in ("half", "float16") else torch.bfloat16,
            hidden_size=sizes.hidden, num_experts=count, num_local_experts=count, top_k=sizes.top_k + fused,
            intermediate_size=divided(sizes.intermediate, self._flags.tp_size, "rows of an expert", "SGLang"),
            max_tokens=1, quantization_config=self._weights.given, prefixes=names_in_a_checkpoint(prefix),
        )  # fmt: skip

    def _block(self, shared: str, sizes: ExpertSizes) -> layers.BlockLayer:
        if (
            not self._fuses(sizes)
            and len({*self._formats(shared, ["gate_proj", "down_proj"], "the shared expert")}) > 1
        ):
            raise Unsupported(obstacles.OWN_LAYOUT.format("the shared expert"))
        return layers.BlockLayer()

    def _mixer(self) -> layers.MixerLayer:
        *counts, key, value = read_mixers(self._config).heads or self._config.missing("linear_num_value_heads")
        k_heads, v_heads = (divided(n, self._flags.tp_size, "heads of the delta rule", "SGLang") for n in counts)
        heads = Heads(k_heads, v_heads, key, value, 1e-6, "silu", interleaved=False, allow_negative_eigenvalues=False)
        return layers.MixerLayer(heads=heads, conv_width=self._config.number("linear_conv_kernel_dim"))

    def as_data(self) -> dict[str, Any]:
        parts = shares_of(self.counts, self._settings.parts)
        for part in () if self._inputs else parts.values():
            part["reasons"].append(obstacles.OTHER_MODEL)
        about = {"model": self._config.source, "engine": "sglang", "card": card_name(self._card)}
        gain = msgspec.to_builtins(self._gain())
        return {**about, "parts": parts, "flags": [], "gain": gain, "notes": list(self._notes())}

    def as_lines(self) -> Iterator[str]:
        nothing = " nothing" * serves_nothing(self.counts)
        yield f"For {self._config.source} on {card_name(self._card)}, tilestep in SGLang would serve{nothing}:"
        yield from describe_parts(self.counts, "SGLang", self._settings.parts if self._inputs else (), {})
        if self._inputs:
            yield from ("", *describe_gain(self._gain(), "tilestep serve-bench --engine sglang"))
        if notes := list(self._notes()):
            yield from ("", *notes)

    def _gain(self) -> Gain | None:
        flags = self._flags
        case = Case(
            engine="SGLang", config=self._config, card=self._card, counts=self.counts, ranks=flags.tp_size,
            served_formats=self._served_formats, speculates=bool(flags.speculative_algorithm),
            has_replay_ssm=bool(flags.enable_linear_replayssm),
        )  # fmt: skip
        return nearest_gain(case)

    def _notes(self) -> Iterator[str]:
        flags, weights = self._flags, self._weights
        if not self._inputs:
            yield "In SGLang, tilestep serves only the Qwen3.5 family and Qwen3-Next."
            return
        if (
            weights.scheme_of("model.layers.0.mlp.experts.0.gate_proj").codes == "int8"
            and flags.quantization != "w8a8_int8"
        ):
            yield "SGLang itself would not start, since it loads int8 experts only with --quantization w8a8_int8."
        given = [*NOT_FOLLOWED, *["quantization"] * (flags.quantization != "w8a8_int8")]
        if not_followed := [f"--{name.replace('_', '-')}" for name in given if getattr(flags, name)]:
            yield f"This does not take account of {', '.join(not_followed)}, which may change it."
        if self._card.platform == "cuda" and not (self._card.target and self._card.target.has_wgmma):
            yield "On a card other than Hopper this is an estimate, since SGLang picks other kernels there."
