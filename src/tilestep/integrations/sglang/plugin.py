"""The entry point that SGLang calls in each of its processes, and our hooks in its model runner.

SGLang only logs an exception of a plugin's or of a hook's, and carries on. So we do not go through its hook registry,
and a fault in `register` ends the process.
"""

import importlib.metadata
import logging
from functools import partial, wraps
from typing import Any

from tilestep._core.checks import checking_values
from tilestep._runtime.tuned import active_table
from tilestep.integrations.common.counts_socket import publish
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.common.summary import layer_entry, summarize
from tilestep.integrations.sglang import block, experts, gdn, layer, obstacles, symbols
from tilestep.integrations.sglang.scope import Scope, counts, logger, read_settings, tally

_TAKE = {"moe": block.take, "gdn": gdn.take, "layer": layer.take}  # In this order: `layer` calls what `gdn` has left.
_SUPPORTS = f"tilestep supports SGLang {symbols.SUPPORTED}"
_off: dict[str, str] = {}  # The parts that do not fit, with the reasons.
_hooks: dict[str, Patches] = {}


class UnsupportedSglang(RuntimeError):
    """A part that was asked for by name does not fit the installed SGLang."""


def register() -> None:
    """Put the parts that TILESTEP_SGLANG names into SGLang. Calling it again changes nothing more."""
    try:
        if "runner" not in _hooks and read_settings().parts:
            active_table()  # A wrong setting must stop the start. Later, it would pass for a refusal.
            checking_values()
            if _fitting_parts(late=False):
                _hook_runner(_hooks.setdefault("runner", Patches()))
    except Exception as error:
        raise SystemExit(f"tilestep cannot start in SGLang: {error}") from error


def _fitting_parts(late: bool) -> list[str]:
    """Switch off, with a warning, the parts that do not fit. For one that was named, raise UnsupportedSglang."""
    settings, version = read_settings(), importlib.metadata.version("sglang")
    for part, reason in symbols.TABLE.mismatches(set(settings.parts).difference(_off), set(), late).items():
        if part in settings.named:
            raise UnsupportedSglang(f"{_SUPPORTS}, and its {part} part does not fit SGLang {version}: {reason}")
        logger.warning("tilestep's %s part is off in SGLang %s: %s; %s", part, version, reason, _SUPPORTS)
        tally.hand_back(f"{part}_part", _off.setdefault(part, reason), logging.DEBUG)
    if (parts := [part for part in settings.parts if part not in _off]) and late and version != symbols.SUPPORTED:
        logger.warning("%s, not %s, although it has the names that we need", _SUPPORTS, version)
    return parts


def _hook_runner(patches: Patches) -> None:
    runner = symbols.RUNNER.get()
    stock_load, stock_capture = runner.load_model, runner.init_cuda_graphs

    @wraps(stock_load)
    def load_model(self: Any) -> None:
        parts = _fitting_parts(late=True)
        self._tilestep = (parts, Scope(self, read_settings().backend)) if parts else None
        if "gdn" in parts and "gdn" not in _hooks:
            gdn.install(_hooks.setdefault("gdn", Patches()))
        with Patches() as loading:
            for kind in symbols.DECODERS * ("moe" in parts):
                loading.after(kind.get(), "__init__", partial(experts.watch_loading, scope=self._tilestep[1]))
            stock_load(self)

    @wraps(stock_capture)
    def init_cuda_graphs(self: Any, capture_decode_cuda_graph: bool = True) -> None:
        if waiting := vars(self).pop("_tilestep", None):
            _take_layers(self, *waiting)
        stock_capture(self, capture_decode_cuda_graph)

    patches.set_methods(runner, load_model, init_cuda_graphs)


def _take_layers(runner: Any, parts: list[str], scope: Scope) -> None:
    """The weights and the pools exist, and no graph has been captured."""
    modules, before = list(runner.model.modules()), counts()
    decoders = list(filter(symbols.is_decoder, modules))
    tally.watch(*map(layer_entry, parts))
    with runner.model_context(), symbols.IN_CONTEXT.get()(symbols.CONTEXT.get()(attn_backend=runner.attn_backend)):
        for part in parts:
            for decoder in decoders:
                _TAKE[part](decoder, scope)
    for module in modules if "moe" in parts and not decoders else ():
        if isinstance(module, symbols.EXPERTS.get()):
            tally.hand_back("moe_layers", obstacles.OTHER_MODEL, logging.INFO)
    logger.log(*summarize(tally, before, importlib.metadata.version("sglang"), parts, _off, read_settings().named))
    publish("SGLang scheduler", counts, logger)
