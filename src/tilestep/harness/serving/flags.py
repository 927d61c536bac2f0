"""The flags of `vllm serve`: reading the user's, and adding those that make a comparison fair."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilestep.harness.serving.loads import Load

DRAFT_HEADS = ("bf16", "fp8", "nvfp4")
REPLAY_SSM = "--use-replayssm"
# The flags that we set ourselves, or that would put the server out of our reach.
_RESERVED = (
    "--host", "--port", "--uds", "--api-key", "--served-model-name", "--model", "--worker-extension-cls", "--headless",
    "--ssl-keyfile", "--ssl-certfile", "--skip-tokenizer-init", "--middleware", "--grpc", "--grpc-port",
)  # fmt: skip
_SPECULATION = ("--speculative-config", "-sc", "--spec-method", "--spec-model", "--spec-tokens")
# With any of these, the user has made a choice of CUDA graphs, or may have.
_GRAPHS = (
    "--compilation-config", "-cc", "--enforce-eager", "--cudagraph-capture-sizes", "--max-cudagraph-capture-size",
    "--config",
)  # fmt: skip
LARGE_GRAPHS = ["--compilation-config", json.dumps({"max_prefill_cudagraph_capture_tokens": 8192})]
_FEWEST_REQUESTS = 64
_SHARE_ACCEPTED = 2 / 3  # Of the drafts, which is about what this family's own drafters reach on chat.


def has_flag(arguments: Sequence[str], *flags: str) -> bool:
    """Return whether any of `flags` is given, in any of vLLM's spellings: `--a_b`, `--a-b=value` or `--a-b.key`."""
    return any(argument.partition("=")[0].partition(".")[0].replace("_", "-") in flags for argument in arguments)


def check_arguments(arguments: Sequence[str], reserved: Sequence[str] = _RESERVED) -> None:
    for flag in reserved:
        if has_flag(arguments, flag):
            raise ValueError(f"{flag} cannot be passed on, since serve-bench starts and reaches the servers itself")


def speculates(arguments: Sequence[str]) -> bool:
    return has_flag(arguments, *_SPECULATION)


@dataclass(frozen=True)
class Speculation:
    """Multi-token prediction (MTP) with the model's own drafter, as the command's options describe it."""

    drafts: int
    acceptance_length: float | None = None  # The mean number of tokens that a round gives, if it is dictated.
    head: str | None = None

    def __post_init__(self) -> None:
        if self.head not in (None, *DRAFT_HEADS):
            raise ValueError(f"--draft-head is {self.head!r}; expected one of {', '.join(DRAFT_HEADS)}")
        if self.acceptance_length is not None and not 1 <= self.acceptance_length <= self.drafts + 1:
            raise ValueError(f"--acceptance-length is {self.acceptance_length:g}; expected 1 to {self.drafts + 1}")

    def dictated_length(self, random_weights: bool) -> float | None:
        """A random drafter's own rate would mean nothing."""
        return self.acceptance_length or (round(1 + _SHARE_ACCEPTED * self.drafts, 2) if random_weights else None)

    def flags(self, random_weights: bool, tuned: bool) -> list[str]:
        config: dict[str, object] = {"method": "mtp", "num_speculative_tokens": self.drafts}
        if length := self.dictated_length(random_weights):
            config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": length}
        if (head := self.head or ("fp8" if tuned else "bf16")) != "bf16":
            config["draft_lm_head_quantization"] = head
        return [_SPECULATION[0], json.dumps(config)]


def shared_flags(own: Sequence[str], speculation: Speculation | None, random_weights: bool, tuned: bool) -> list[str]:
    """What both sides get. If `tuned`, that includes the settings that are best for both, where the user has none."""
    if speculation and speculates(own):
        raise ValueError("--drafts and vLLM's own --speculative-config both describe speculation; give one of them")
    graphs = LARGE_GRAPHS if tuned and not has_flag(own, *_GRAPHS) else []
    return [*own, *graphs, *(speculation.flags(random_weights, tuned) if speculation else ())]


def stock_variants(arguments: Sequence[str], has_replay_ssm: bool) -> list[list[str]]:
    """Further flags that make stock faster under some loads and slower under others, so that each must be tried."""
    return [[REPLAY_SSM]] if has_replay_ssm and not has_flag(arguments, REPLAY_SSM, "--no-use-replayssm") else []


def with_sizes(arguments: Sequence[str], loads: Sequence[Load], max_tokens: int, together: bool) -> list[str]:
    """The arguments, after our defaults for the sizes that they leave out."""
    # A hybrid model does not start unless its cache has a state for each of `--max-num-seqs`.
    defaults = {"--max-model-len": str(max_tokens), "--max-num-seqs": str(most_requests(loads))}
    if together:
        defaults["--gpu-memory-utilization"] = "0.05"
    return with_defaults(arguments, defaults)


def most_requests(loads: Sequence[Load]) -> int:
    return max(_FEWEST_REQUESTS, *(load.concurrency for load in loads))


def with_defaults(arguments: Sequence[str], defaults: Mapping[str, str]) -> list[str]:
    missing = [flag for flag in defaults if not has_flag(arguments, flag)]
    return [*(word for flag in missing for word in (flag, defaults[flag])), *arguments]
