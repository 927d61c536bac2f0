"""Those flags of `sglang serve` that change what the plugin serves."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from tilestep.harness.explain.flags import MAX_RANKS
from tilestep.integrations.sglang.obstacles import FLAGS

# These matter too, in ways that only SGLang itself can work out.
NOT_FOLLOWED = ("config", "json_model_override_args", "model_impl", "fp8_gemm_backend")
_OTHERS = (
    "disable_shared_experts_fusion",
    "dtype",
    "enable_deterministic_inference",
    "quantization",
    "speculative_algorithm",
)
_ALIASES = {
    "tp": "tp_size", "tensor_parallel_size": "tp_size", "ep": "ep_size", "expert_parallel_size": "ep_size",
    "decode_context_parallel_size": "dcp_size", "attention_data_parallel_size": "attn_dp_size",
    "attention_context_parallel_size": "attn_cp_size", "moe_data_parallel_size": "moe_dp_size",
}  # fmt: skip


def read_flags(arguments: Sequence[str], tp: int | None = None) -> Any:
    """An attribute for each flag that matters, which is None if it was not given. All others are passed over."""
    if arguments and not arguments[0].startswith("-"):
        raise ValueError(f"{arguments[0]!r} is no option of `sglang serve`; name one model, and put its flags after --")
    values: dict[str, Any] = dict.fromkeys((*FLAGS, *_OTHERS, *NOT_FOLLOWED))
    for word, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        flag, has_value, text = word.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if flag.startswith("--") and (name := _ALIASES.get(name, name)) in values:
            values[name] = _value(text) if has_value else following.startswith("--") or _value(following)
    if None not in (tp, given := values["tp_size"]) and tp != given:
        raise ValueError(f"--tp is {tp}, but --tp-size is {given}; give one of them")
    ranks = values["tp_size"] = next(size for size in (given, tp, 1) if size is not None)
    if type(ranks) is not int or not 1 <= ranks <= MAX_RANKS:
        raise ValueError(f"--tp-size is {ranks}; expected a number from 1 to {MAX_RANKS}")
    return SimpleNamespace(**values)


def _value(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text
