"""The entry point that vLLM calls in each of its processes."""

import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

from tilestep._core.checks import checking_values
from tilestep._core.version import __version__
from tilestep._runtime.tuned import active_table
from tilestep.integrations.common.counts_socket import publish
from tilestep.integrations.common.patches import Patches, SymbolMismatch
from tilestep.integrations.common.summary import summarize
from tilestep.integrations.vllm import (
    attention,
    conv,
    draft,
    head,
    loading,
    normed_block,
    proving,
    quant,
    rope,
    slots,
    symbols,
)
from tilestep.integrations.vllm.conv_contest import ConvContest, served_convs
from tilestep.integrations.vllm.counting import counts, logger, tally
from tilestep.integrations.vllm.gdn import hooks as gdn
from tilestep.integrations.vllm.gdn.contest import MixerContest
from tilestep.integrations.vllm.layer import hooks as layer
from tilestep.integrations.vllm.layer.contest import DecoderContest
from tilestep.integrations.vllm.moe import hooks as moe
from tilestep.integrations.vllm.moe import kernel_layout, qwen4
from tilestep.integrations.vllm.moe.block_contest import BlockContest
from tilestep.integrations.vllm.releases import SUPPORTED, describe_supported, installed_version, is_supported
from tilestep.integrations.vllm.settings import Settings, read_settings
from tilestep.integrations.vllm.step import hooks as step
from tilestep.integrations.vllm_ascend import worker as ascend

_PARTS = {
    "conv": (conv.install, "conv"),
    "slots": (slots.install, "slot mapping"),
    "moe": (moe.install, "MoE experts"),
    "gdn": (gdn.install, "the gated delta rule"),
    "layer": (layer.install, "norms and projections"),
    "draft": (draft.install, "the drafts' head"),
    "quant": (quant.install, "the inputs of large FP8 projections"),
    "router": (normed_block.install, "routers with their norms"),
    "rope": (rope.install, "what comes before attention"),
    "attention": (attention.install, "attention in decode steps"),
    "head": (head.install, "the model's head"),
    "step": (step.install, "steady decode steps"),
}
# These parts take over from a worker that has loaded its model. A later one's hooks are around an earlier one's.
_AFTER_LOADING = {
    "quant": quant.take_over,
    "router": normed_block.take_over,
    "rope": rope.take_over,
    "attention": attention.take_over,
    "head": head.take_over,
    "step": step.take_over,
}
# This process's state: the parts that are on, those that are off with the reasons, and the hooks that all share.
_on: dict[str, Patches] = {}
_off: dict[str, str] = {}
_hooks: dict[str, Patches] = {}


class UnsupportedVllm(RuntimeError):
    """A part that was asked for by name does not fit the installed vLLM."""


def register() -> None:
    """Put the parts that TILESTEP_VLLM names into vLLM. Calling it again changes nothing more.

    A part that does not fit the installed vLLM stays off, with a warning. If TILESTEP_VLLM has that part's own name,
    this raises UnsupportedVllm instead, with nothing replaced.
    """
    _allow_the_rust_front_end()
    settings = read_settings()
    if not (wanted := [part for part in settings.parts if part not in _on and part not in _off]):
        return
    # A wrong setting must stop the start. Later, it would pass for a refusal and send every call to vLLM.
    active_table()
    checking_values()
    try:
        version = installed_version()
    except SymbolMismatch as error:
        raise UnsupportedVllm(str(error)) from error
    if on_ascend():
        _hand_over_to_ascend(settings)
        return
    if device := unknown_device():
        logger.warning("tilestep leaves everything to vLLM, which has found %s", device)
        return
    _switch_off(find_mismatches(wanted, settings), settings)
    if not (parts := [part for part in wanted if part not in _off]):
        return
    if not is_supported(version):
        logger.warning("%s, not %s, although it has the names that we need", describe_supported(), version)
    _register_variables(settings)
    if "worker" not in _hooks:
        _hook_workers(_hooks.setdefault("worker", Patches()), start_worker)
    for part in parts:
        _PARTS[part][0](settings, _on.setdefault(part, Patches()))
    # vLLM's first process loads plugins before it sets logging up, and until then Python shows only warnings.
    level = logging.INFO if logger.hasHandlers() else logging.WARNING
    logger.log(level, "tilestep %s is switched on for %s", __version__, ", ".join(_PARTS[part][1] for part in parts))


def on_ascend() -> bool:
    """Whether vLLM Ascend has claimed the machine."""
    return unknown_device() is not None and symbols.PLATFORM.get().device_type == "npu"


def _hand_over_to_ascend(settings: Settings) -> None:
    """That adapter has never run on an NPU, so `all` switches none of it on. It starts in the workers alone."""

    def start() -> None:
        if "ascend" not in _hooks:
            try:
                ascend.start(settings.named, tally, logger, _hooks.setdefault("ascend", Patches()))
            except SymbolMismatch as error:
                raise UnsupportedVllm(str(error)) from error

    if not ascend.PARTS.keys() & settings.named:
        logger.warning("on an NPU, tilestep serves only these parts, and only by name: %s", ",".join(ascend.PARTS))
    elif "worker" not in _hooks:
        _register_variables(settings)
        _hook_workers(_hooks.setdefault("worker", Patches()), start)


def unknown_device() -> str | None:
    """The kind of device that vLLM will use, if we have no adapters for it."""
    if (kinds := _device_kinds()) and not any(kinds.values()):
        return f"a device that we have no adapters for ({symbols.PLATFORM.get().device_type or 'none'})"
    return None


def _device_kinds() -> dict[str, bool]:
    try:
        platform = symbols.PLATFORM.get()
        return {"cpu": platform.is_cpu(), "gpu": platform.is_cuda_alike(), "cuda": platform.is_cuda()}
    except (SymbolMismatch, AttributeError, TypeError):  # The table of names then says which one is missing.
        return {}


def find_mismatches(parts: list[str], settings: Settings, late: bool = False) -> dict[str, str]:
    """Why each of these parts cannot run in the installed vLLM, if it cannot. `late` checks a worker's names."""
    conditions = {name for name, holds in {**_device_kinds(), "exchange": settings.fused_mode}.items() if holds}
    mismatches = symbols.TABLE.mismatches(set(parts), conditions, late)
    return {part: mismatches[part] for part in parts if part in mismatches}


def _switch_off(mismatches: dict[str, str], settings: Settings) -> None:
    version = installed_version()
    if lines := [f"  {part}: {reason}" for part, reason in mismatches.items() if part in settings.named]:
        advice = f"Install vLLM {' or '.join(SUPPORTED)}, or take these parts out of TILESTEP_VLLM."
        heading = f"{describe_supported()}, and these parts do not fit vLLM {version}:"
        raise UnsupportedVllm("\n".join((heading, *lines, advice)))
    for part, reason in mismatches.items():
        logger.warning("tilestep's %s part is off in vLLM %s: %s; %s", part, version, reason, describe_supported())
        _on.pop(part, Patches()).close()
        _off[part] = reason
        tally.hand_back(f"{part}_part", reason, logging.DEBUG)


def _register_variables(settings: Settings) -> None:
    """vLLM sends the variables that it knows to its Ray actors, and keys its compile cache on them."""
    variables = symbols.VARIABLES.get()
    for name in [name for name in os.environ if name.startswith("TILESTEP_")]:
        variables[name] = lambda name=name: os.environ.get(name)
    variables["TILESTEP_VLLM"] = lambda: f"{__version__} {sorted(_on)} {settings} {sorted(proving.handed_back)}"


def _allow_the_rust_front_end() -> None:
    """In its `auto` mode, vLLM keeps the Python front end if any plugin is installed that it does not know.

    We change nothing in a front end, whether we are switched on or not, so we join the plugins that it knows.
    """
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "").strip().lower() != "auto":
        return
    try:
        if symbols.NEUTRAL_PLUGINS.exists:
            known = symbols.NEUTRAL_PLUGINS.get()
            _hooks.setdefault("front end", Patches()).rebind(known, known | {("tilestep", "tilestep")})
    except SymbolMismatch as error:
        logger.warning("vLLM may pick its Python front end, since %s; VLLM_USE_RUST_FRONTEND=1 picks Rust", error)


def _hook_workers(patches: Patches, start: Callable[[], None]) -> None:
    patches.after(symbols.WORKER_WRAPPER.get(), "init_device", lambda _: start())
    # A method that `collective_rpc` can call by name, which needs no pickling.
    patches.set(symbols.WORKER_BASE.get(), "tilestep_counts", staticmethod(counts))


def start_worker() -> None:
    """Check the names that only a worker may import, and watch its loading. No weight is loaded yet."""
    if "loading" in _hooks:
        return
    settings = read_settings()
    _switch_off(find_mismatches(list(_on), settings, late=True), settings)
    if not _on:
        return
    worker, patches = symbols.WORKER.get(), _hooks.setdefault("loading", Patches())
    stock = worker.load_model

    @wraps(stock)
    def load_model(self: Any, *, load_dummy_weights: bool = False) -> None:
        before = counts()
        is_proved = not _on.keys().isdisjoint(symbols.SET_CONFIG.parts)
        with proving.loading(self, settings) if is_proved else nullcontext() as prover:
            stock(self, load_dummy_weights=load_dummy_weights)
            loading.finish()
            if prover is not None:
                _prove_loaded_layers(prover, self.vllm_config)
        count_loaded_layers(self.vllm_config)
        for part in filter(_on.__contains__, _AFTER_LOADING):
            _AFTER_LOADING[part](self, settings)
        logger.log(*summarize(tally, before, installed_version(), _on.keys(), _off, settings.named))
        publish(f"vLLM worker of rank {self.rank}", counts, logger)

    patches.set(worker, "load_model", load_model)
    if "moe" in _on or "layer" in _on:
        kernel_layout.guard_worker(patches)
    if "moe" in _on:
        qwen4.install(settings, _on["moe"])


def _prove_loaded_layers(prover: proving.Prover, engine: Any) -> None:
    """The order matters: a delta rule that goes back takes its decoder layer with it, and starts to call the conv."""
    prover.settle(BlockContest, prover.entered[BlockContest])
    prover.settle(MixerContest, prover.entered[MixerContest])
    prover.settle(DecoderContest, layer.follow_the_mixers(prover.entered[DecoderContest]))
    prover.settle(ConvContest, served_convs(engine.compilation_config.static_forward_context.values()))
    prover.report()


def count_loaded_layers(engine: Any) -> None:
    """Take the decisions that had to wait for the weights, and count the layers that no part was asked about."""
    loading.finish()
    layers = engine.compilation_config.static_forward_context.values()
    if "conv" in _on:
        conv.count_layers(layers, read_settings())
    if "slots" in _on:
        slots.count_layers(layers)
