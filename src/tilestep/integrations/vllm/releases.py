"""The vLLM releases that the plugin supports, and all that differs between them.

They are the two newest. To add one, add its column and delete the oldest one's, with any row that no longer differs.
"""

from functools import cache

from tilestep._core.extras import release
from tilestep.integrations.common.patches import find

SUPPORTED = ("0.35", "0.36")

# A row is a `$word` of `symbols.py`. An empty name means that the release has no such thing.
_DIFFERENCES = {
    "conv_launch_hints": ("", ", enable_pdl=False"),
    "cpu_conv_prefill_entry": ("", "causal_conv1d_fn_cpu_dispatch"),
    "cpu_conv_update_entry": ("", "causal_conv1d_update_cpu_dispatch"),
    "output_gate_options": ("scale=None", "scale=None, key=None"),
    "model_share_config": ("", "model_share_config"),
    "neutral_plugins": ("", "_FRONTEND_NEUTRAL_GENERAL_PLUGINS"),
    "ring_cursors": ("", "use_replayssm_trackers"),
    "place_shared_expert": ("", "_run_shared_expert_outside_moe"),
    "int8_kernels": ("scaled_mm", "int8"),
    "int8_config": ("scaled_mm.ScaledMMLinearKernel:Int8ScaledMMLinearLayerConfig", "int8.base:Int8LinearLayerConfig"),
    "fp8_kernels": ("scaled_mm", "fp8"),
    "cutlass_int8": ("CutlassInt8ScaledMMLinearKernel", "CutlassInt8LinearKernel"),
    "triton_int8": ("TritonInt8ScaledMMLinearKernel", "TritonInt8LinearKernel"),
    "cutlass_fp8": ("CutlassFP8ScaledMMLinearKernel", "CutlassFp8LinearKernel"),
    "cutlass_fp8_block": ("CutlassFp8BlockScaledMMKernel", "CutlassFp8BlockLinearKernel"),
    "deep_gemm_fp8_block": ("DeepGemmFp8BlockScaledMMKernel", "DeepGemmFp8BlockLinearKernel"),
    "flashinfer_fp8_block": ("FlashInferFp8BlockScaledMMKernel", "FlashInferFp8BlockLinearKernel"),
    "dynamic_fp8_block": (
        "FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
        "FlashInferFp8DeepGemmDynamicBlockLinearKernel",
    ),
    "triton_fp8_block": ("TritonFp8BlockScaledMMKernel", "TritonFp8BlockLinearKernel"),
}


def installed_version() -> str:
    """Raises SymbolMismatch if vLLM does not import."""
    return str(find("vllm:__version__"))


def is_supported(version: str) -> bool:
    return release(version) in map(release, SUPPORTED)


def describe_supported() -> str:
    return f"tilestep supports vLLM {' and '.join(SUPPORTED)}"


def spellings() -> dict[str, str]:
    """The installed release's column."""
    return _column(installed_version())


@cache
def _column(version: str) -> dict[str, str]:
    """Any other release is taken for the newest one, since a build from source may have no meaningful version."""
    index = next((index for index, known in enumerate(SUPPORTED) if release(known) == release(version)), -1)
    return {word: row[index] for word, row in _DIFFERENCES.items()}
