"""Those flags of `vllm serve` that change what the plugin serves."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

MAX_RANKS = 4096
_Ranks = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
_SHORT = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    **{f"O{level}": "optimization_level" for level in ("", 0, 1, 2, 3)},
    "pcp": "prefill_context_parallel_size",
    "ep": "enable_expert_parallel",
    "sc": "speculative_config",
    "q": "quantization",
    "cc": "compilation_config",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
}
# These matter too, in ways that only vLLM itself can work out.
_NOT_FOLLOWED = (
    "config", "cpu_offload_gb", "hf_config_path", "hf_overrides", "kernel_config", "linear_backend", "model_impl",
    "offload_group_size", "optimization_level", "quantization", "quantization_config", "weight_transfer_config",
)  # fmt: skip


class Speculation(msgspec.Struct, frozen=True):
    method: str = ""
    num_speculative_tokens: int = 0
    draft_sample_method: str = "greedy"
    draft_lm_head_quantization: str | None = None

    @property
    def is_mtp(self) -> bool:
        """vLLM also takes a family's own name for it, such as qwen3_next_mtp."""
        return self.method.endswith("mtp")


class _Eplb(msgspec.Struct, frozen=True):
    use_async: bool = True


class Flags(msgspec.Struct, frozen=True):
    """Each field has the name and the default of vLLM's option."""

    tensor_parallel_size: _Ranks = 1
    data_parallel_size: _Ranks = 1
    pipeline_parallel_size: _Ranks = 1
    prefill_context_parallel_size: _Ranks = 1
    enable_expert_parallel: bool = False
    enable_eplb: bool = False
    eplb_config: _Eplb = _Eplb()
    enable_elastic_ep: bool = False
    enable_lora: bool = False
    enable_sleep_mode: bool = False
    enforce_eager: bool = False
    monokernel: bool = False
    use_replayssm: bool = False
    all2all_backend: str = "allgather_reducescatter"
    moe_backend: str = "auto"
    load_format: str = "auto"
    dtype: Literal["auto", "half", "float16", "bfloat16", "float", "float32"] = "auto"
    speculative_config: Speculation | None = None
    compilation_config: dict[str, Any] = {}

    @property
    def is_sequence_parallel(self) -> bool:
        return self.enable_expert_parallel and self.tensor_parallel_size > 1 and self.data_parallel_size > 1


def read_flags(arguments: Sequence[str], tp: int | None = None) -> tuple[Flags, list[str]]:
    """Also list the flags that matter and that we cannot follow. All others are passed over, with their values."""
    if arguments and not arguments[0].startswith("-"):
        raise ValueError(f"{arguments[0]!r} is no option of `vllm serve`; name one model, and put its flags after --")
    values: dict[str, Any] = {} if tp is None else {"tensor_parallel_size": tp}
    for word, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        if word.startswith("-"):
            _store(values, word, following)
    try:
        flags = msgspec.convert(values, Flags, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"a flag for vLLM has a wrong value: {error}") from error
    if tp not in (None, flags.tensor_parallel_size):
        raise ValueError(f"--tp is {tp}, but --tensor-parallel-size is {flags.tensor_parallel_size}; give one of them")
    return flags, [f"--{name.replace('_', '-')}" for name in _NOT_FOLLOWED if name in values]


def _full_name(name: str) -> str:
    """vLLM also takes the start of a name, if no other starts so."""
    longer = [field for field in Flags.__struct_fields__ if field.startswith(name)]
    return _SHORT.get(name) or (longer[0] if len(longer) == 1 and len(name) > 3 else name)


def _store(values: dict[str, Any], word: str, following: str) -> None:
    """vLLM takes `--a-b 1`, `--a_b=1`, `--no-a-b`, `--a-b '{"c": 1}'` and `--a-b.c 1`."""
    flag, has_value, text = word.partition("=")
    name, dot, keys = flag.lstrip("-").replace("-", "_").partition(".")
    *outer, last = f"{_full_name(name.removeprefix('no_'))}{dot}{keys}".split(".")
    value: Any = text if has_value else not name.startswith("no_") if following.startswith("-") else following
    if isinstance(value, str) and value.lstrip().startswith("{") and (outer or [last])[0] in Flags.__struct_fields__:
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(f"{flag} is not valid JSON: {error}") from error
    for key in outer:
        if not isinstance(values.get(key), dict):
            values[key] = {}
        values = values[key]
    values[last] = (
        {**values[last], **value} if isinstance(value, dict) and isinstance(values.get(last), dict) else value
    )
