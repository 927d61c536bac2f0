"""The entry point that vLLM calls in each of its processes."""

import logging

from tilestep._core.checks import checking_values
from tilestep._core.extras import release
from tilestep._core.version import __version__
from tilestep._runtime.tuned import active_table
from tilestep.integrations.common.seams import Misfit, find
from tilestep.integrations.vllm import conv, moe, slots
from tilestep.integrations.vllm.counting import counts, logger
from tilestep.integrations.vllm.gdn import layer as gdn_layer
from tilestep.integrations.vllm.layer import decoder
from tilestep.integrations.vllm.settings import read_settings

TESTED_VLLM = "0.35"
_PARTS = {
    "conv": (conv.prepare, "conv"),
    "slots": (slots.prepare, "slot mapping"),
    "moe": (moe.prepare, "MoE experts"),
    "gdn": (gdn_layer.prepare, "the gated delta rule"),
    "layer": (decoder.prepare, "norms and projections"),
}
_installed: set[str] = set()


class UnsupportedVllm(RuntimeError):
    """The installed vLLM is not what the plugin was written for."""


def register() -> None:
    """Put the parts that TILESTEP_VLLM names into vLLM. Calling it again changes nothing more.

    Raises UnsupportedVllm, with nothing replaced, if any of them does not fit the installed vLLM.
    """
    settings = read_settings()
    parts = [part for part in settings.parts if part not in _installed]
    if not parts:
        return
    # A wrong setting must stop the start. Later, it would pass for a refusal and send every call to vLLM.
    active_table()
    checking_values()
    try:
        version, platform = find("vllm:__version__"), find("vllm.platforms:current_platform")
        worker, variables = find("vllm.v1.worker.worker_base:WorkerBase"), find("vllm.envs:environment_variables")
    except Misfit as error:
        raise UnsupportedVllm(str(error)) from error
    if not (platform.is_cuda_alike() or platform.is_cpu()):
        logger.warning("tilestep leaves everything to vLLM: it has no adapters for %s devices", platform.device_type)
        return
    installers, misfits = [], []
    for part in parts:
        try:
            installers.append(_PARTS[part][0](settings))
        except Misfit as error:
            misfits.append(f"  {part}: {error}")
    if misfits:
        lines = (
            f"tilestep's adapters are for vLLM {TESTED_VLLM}, and do not fit vLLM {version}:",
            *misfits,
            f"Install vLLM {TESTED_VLLM}, or take these parts out of TILESTEP_VLLM.",
        )
        raise UnsupportedVllm("\n".join(lines))
    if release(version) != release(TESTED_VLLM):
        logger.warning("tilestep is tested with vLLM %s, not %s, although the signatures match", TESTED_VLLM, version)
    # A method that `collective_rpc` can call by name, which needs no pickling.
    worker.tilestep_counts = staticmethod(counts)
    # vLLM keys its compile cache on these variables. Without ours, it would reuse a graph that was traced without us.
    variables["TILESTEP_VLLM"] = lambda: f"{__version__} {settings}"
    for install in installers:
        install()
    _installed.update(parts)
    # vLLM's first process loads plugins before it sets logging up, and until then Python shows only warnings.
    level = logging.INFO if logger.hasHandlers() else logging.WARNING
    logger.log(level, "tilestep %s is switched on for %s", __version__, ", ".join(_PARTS[part][1] for part in parts))
