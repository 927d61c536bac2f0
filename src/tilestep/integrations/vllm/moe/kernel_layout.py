"""Keeping experts that are laid out for one kernel away from another.

After loading, vLLM reorders a layer's experts for its kernel, often with no change of shape: one of them swaps the gate
and up rows. Several of its features then pass those tensors from one engine to another, and nothing in them says which
order they have. So we take experts only where they come and go as a checkpoint holds them.
"""

from functools import wraps
from typing import Any
from weakref import WeakSet

from tilestep.integrations.common.patches import Patches
from tilestep.integrations.vllm import reasons, symbols

# This lists what is known to be safe, so that a new back end is left to vLLM.
_CHECKPOINT_TRANSFERS = ("inproc", "ipc", "nccl", "nccl_m2n", "sharded_rdt")

holders: "WeakSet[Any]" = WeakSet()  # The layers of this process whose experts are in our layout.
copied: "WeakSet[Any]" = WeakSet()  # The linear layers of which we keep a copy, made from a checkpoint's layout.


def obstacle(engine: Any) -> str | None:
    """Why this engine's experts must be in vLLM's layout, if they must."""
    draft = engine.speculative_config and engine.speculative_config.draft_load_config
    for config in filter(None, (engine.load_config, draft)):
        if reason := reasons.for_load_format(config.load_format):
            return reason
    if (transfer := engine.weight_transfer_config) and transfer.backend not in _CHECKPOINT_TRANSFERS:
        return f"weights are updated by {transfer.backend}, which may send them laid out for a kernel of vLLM's"
    if getattr(engine, "model_share_config", None) is not None:
        return "weights are shared with other engines, which expect vLLM's layout"
    return None


def guard_worker(patches: Patches) -> None:
    """Make a worker refuse, before it writes anything, to take or give our experts in a kernel's layout."""
    worker = symbols.WORKER.get()
    stock_reload = worker.reload_weights

    @wraps(stock_reload)
    def reload_weights(
        self: Any, weights_iterator: Any = None, weights_path: str | None = None, is_checkpoint_format: bool = True
    ) -> None:
        if not is_checkpoint_format:
            _refuse("A reload with is_checkpoint_format=False")
            if copied:
                raise ValueError(
                    "A reload with is_checkpoint_format=False would miss tilestep's copies of the 4-bit linear layers; "
                    "start vLLM without the moe and layer parts, as in TILESTEP_VLLM=conv,slots,gdn"
                )
        stock_reload(self, weights_iterator, weights_path, is_checkpoint_format)

    def guarded(name: str) -> Any:
        save = getattr(worker, name)

        @wraps(save)
        def checked_save(*arguments: Any, **keywords: Any) -> None:
            _refuse(name)
            save(*arguments, **keywords)

        return checked_save

    patches.set(worker, "reload_weights", reload_weights)
    for name in ("save_sharded_state", "save_tensorized_model"):
        patches.set(worker, name, guarded(name))


def _refuse(action: str) -> None:
    if holders:
        raise ValueError(
            f"{action} needs the experts in the layout of vLLM's kernel, and tilestep holds them in its own; "
            f"start vLLM without the moe part, as in TILESTEP_VLLM=conv,slots,gdn{'' if copied else ',layer'}"
        )
