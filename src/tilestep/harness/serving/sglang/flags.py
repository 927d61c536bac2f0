"""The flags of `sglang serve`: reading the user's, and adding those that make a comparison fair."""

from collections.abc import Sequence

from tilestep.harness.serving.flags import Speculation, has_flag

# The flags that we set ourselves, or that would put the server out of our reach or open other ports.
RESERVED = (
    "--host", "--port", "--api-key", "--admin-api-key", "--served-model-name", "--model", "--model-path", "--config",
    "--ssl-keyfile", "--ssl-certfile", "--skip-tokenizer-init", "--tokenizer-worker-num", "--grpc-mode", "--grpc-port",
    "--use-ray", "--dist-init-addr", "--nnodes", "--dp-size", "--data-parallel-size", "--disaggregation-mode",
)  # fmt: skip
# SGLang has only a variable for this. It stands among the flags, so that a stored run holds it.
ACCEPTANCE = "SGLANG_SIMULATE_ACC_LEN"
_REPLAY_SSM, _REPLAY_SSM_SPEC = "--enable-linear-replayssm", "--enable-linear-replayssm-spec"


def speculates(arguments: Sequence[str]) -> bool:
    return has_flag(arguments, "--speculative-algorithm")


def shared_flags(own: Sequence[str], speculation: Speculation | None, random_weights: bool) -> list[str]:
    """What both sides get. SGLang captures graphs for prompts unasked, so there is no flag to add for speed."""
    if speculation is None:
        return [*own]
    if speculates(own):
        raise ValueError("--drafts and SGLang's --speculative-algorithm both describe speculation; give one of them")
    if speculation.head not in (None, "bf16"):
        raise ValueError(f"--draft-head is {speculation.head}, and SGLang's drafter shares the model's own head")
    drafts, length = speculation.drafts, speculation.dictated_length(random_weights)
    options = {"algorithm": "NEXTN", "num-steps": drafts, "eagle-topk": 1, "num-draft-tokens": drafts + 1}
    flags = [word for name, value in options.items() for word in (f"--speculative-{name}", str(value))]
    return [*own, *flags, *[f"{ACCEPTANCE}={length}"] * bool(length)]


def stock_variants(arguments: Sequence[str], has_replay_ssm: bool) -> list[list[str]]:
    """Further flags that may make stock faster. Without drafts, ReplaySSM does not go with the default cache."""
    if not has_replay_ssm or has_flag(arguments, _REPLAY_SSM, _REPLAY_SSM_SPEC):
        return []
    if speculates(arguments):
        return [[_REPLAY_SSM_SPEC]]
    return [[_REPLAY_SSM, "--disable-radix-cache"]]
