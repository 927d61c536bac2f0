"""The sizes of step at which layers are proved. They are those of vLLM's graphs, which it compiles for anyway."""

from typing import Any

from tilestep.integrations.common.contest import Size

_SMALL_STEP, _PREFILL = 16, range(65, 513)
_WITHOUT_GRAPHS = (1, 16, 256)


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
