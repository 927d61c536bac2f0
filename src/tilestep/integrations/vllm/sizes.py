"""The sizes of step at which layers are proved. They are those of vLLM's graphs, which it compiles for anyway."""

from typing import Any

from tilestep.integrations.common.contest import Contest, Size

_SMALL_STEP, _PREFILL = 16, range(65, 513)
_WITHOUT_GRAPHS = (1, 16, 256)
_RACED = [2**power for power in range(14)]  # Our kernels change only from one power of two to the next.
_RACED_PROMPTS, _LARGEST_DECODE = (64, 512, 2048, 8192), 512


def _captured(engine: Any) -> list[int]:
    config = engine.compilation_config
    return sorted(config.cudagraph_capture_sizes or ()) if config.cudagraph_mode else []


def checked(engine: Any) -> list[Size]:
    """The smallest decode step, a larger one and a prefill, since each takes other kernels of ours."""
    graphs, most = _captured(engine) or _WITHOUT_GRAPHS, engine.scheduler_config.max_num_batched_tokens
    larger = max((tokens for tokens in graphs if tokens <= _SMALL_STEP), default=graphs[0])
    prefill = max((tokens for tokens in graphs if tokens in _PREFILL), default=_WITHOUT_GRAPHS[-1])
    sizes = Size(min(graphs[0], most)), Size(min(larger, most)), Size(min(prefill, most), is_prefill=True)
    return list(dict.fromkeys(sizes))


def raced(engine: Any, contest: Contest) -> list[Size]:
    """The largest graph up to each power of two, and beyond the graphs those powers themselves."""
    graphs, scheduler = _captured(engine), engine.scheduler_config
    most = min(scheduler.max_num_batched_tokens, contest.most_tokens or _RACED[-1])
    prompts = []
    if contest.decode_tokens is not None:  # vLLM runs such a layer's prompts outside its graphs.
        prompts = [Size(min(tokens, most), is_prefill=True) for tokens in _RACED_PROMPTS]
        most = min(most, scheduler.max_num_seqs * contest.decode_tokens, _LARGEST_DECODE)
    tops = [min(power, most) for power in _RACED]
    steps = [Size(max(fit), is_captured=True) for top in tops if (fit := [each for each in graphs if each <= top])]
    steps += [Size(top) for top in tops if top > max(graphs, default=0)]
    return list(dict.fromkeys((*steps, *prompts)))
