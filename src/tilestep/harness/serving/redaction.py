"""Keeping the secrets among a server's flags out of what is printed, logged and stored."""

import re
from collections.abc import Sequence

HIDDEN = "***"
_HUB_TOKEN = "--hf-token"
# The name of a flag, a JSON key or a URL's parameter. `max-num-batched-tokens` and `tokenizer` are not secrets.
_NAME = r"[\w.-]*?(?:secret|password|passwd|credential|signature|authorization)[\w.-]*|[\w.-]*?(?:token|key|key.id)|sig"
_SECRET_FLAG = re.compile(rf"--?(?:{_NAME})", re.IGNORECASE)
_INSIDE_A_VALUE = (
    re.compile(rf"""["'](?:{_NAME})["']\s*:\s*(["'])(?P<secret>(?:\\.|(?!\1).)+)\1""", re.IGNORECASE),
    re.compile(rf"[?&](?:{_NAME})=(?P<secret>[^&\s\"']+)", re.IGNORECASE),
    re.compile(r"://(?P<secret>[^/@\s\"']+)@"),
)


def redacted(arguments: Sequence[str]) -> list[str]:
    """The arguments, with each secret replaced."""
    shown = list(arguments)
    for index, start, end in sorted(_secret_spans(arguments), reverse=True):
        shown[index] = shown[index][:start] + HIDDEN + shown[index][end:]
    return shown


def secrets_in(arguments: Sequence[str]) -> list[str]:
    """List the secrets among the arguments, longest first, so that replacing one never leaves a part of another."""
    found = {arguments[index][start:end] for index, start, end in _secret_spans(arguments)}
    return sorted(found, key=len, reverse=True)


def without_hub_token(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Move the hub's token from the arguments to the environment, since any local user can read a command line."""
    kept = list(arguments)
    variables: dict[str, str] = {}
    for index, start, _ in sorted(_secret_spans(arguments), reverse=True):
        first = index if start else index - 1
        if _is_hub_flag(arguments[first].partition("=")[0]):
            variables.setdefault("HF_TOKEN", arguments[index][start:])
            del kept[first : index + 1]
    return kept, variables


def _is_hub_flag(flag: str) -> bool:
    """Return whether `flag` is --hf-token, or a prefix of it that vLLM's parser would take."""
    return len(flag) > len("--hf-") and _HUB_TOKEN.startswith(flag.replace("_", "-"))


def _secret_spans(arguments: Sequence[str]) -> list[tuple[int, int, int]]:
    """Each secret's argument, and its start and end there."""
    spans, expects_secret = [], False
    for index, argument in enumerate(arguments):
        flag, equals, value = argument.partition("=")
        is_secret_flag = bool(_SECRET_FLAG.fullmatch(flag)) or _is_hub_flag(flag)
        if expects_secret and argument and not argument.startswith("--"):
            spans.append((index, 0, len(argument)))
        elif is_secret_flag and value:
            spans.append((index, len(flag) + 1, len(argument)))
        else:
            spans += [
                (index, *found.span("secret")) for pattern in _INSIDE_A_VALUE for found in pattern.finditer(argument)
            ]
        expects_secret = is_secret_flag and not equals
    return spans
