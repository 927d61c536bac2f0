"""A second copy of a 4-bit linear layer's weights, in our layout.

vLLM reorders such weights for a kernel that is faster than ours in a large step. So it keeps them, and we copy them
just before it does so. After a reload we fill the same memory again, since vLLM's graphs have captured its addresses.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.formats.base import Matrix
from tilestep.integrations.common.patches import same_name_subclass
from tilestep.integrations.common.policy import require_room_for_copies
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.counting import logger
from tilestep.integrations.vllm.moe import kernel_layout
from tilestep.integrations.vllm.moe.schemes import Storage
from tilestep.linear.projection import Projection

_WORKING_BYTES = 5 * 2**30  # Activations, graphs and our copy of the head, none of which exist yet.
_STATES_OF_A_REQUEST = 10  # With prefix caching and 8 drafts.
_PADDING = 1.1  # vLLM rounds a page up to a whole number of attention's blocks.


class Copy:
    """It is no parameter or buffer, so vLLM neither saves it nor expects it in a checkpoint."""

    def __init__(self, storage: Storage, engine: Any) -> None:
        self._storage, self._engine = storage, engine
        self._projection: Projection | None = None
        self._refusal = Unsupported, "its weights have not been loaded"
        self._is_first_load = True

    @property
    def nbytes(self) -> int:
        return 0 if self._projection is None else self._projection.nbytes

    def projection(self) -> Projection:
        """Raises Unsupported if there is no copy."""
        if self._projection is None:
            kind, reason = self._refusal
            raise kind(reason)
        return self._projection

    @torch.no_grad()
    def fill(self, linear: Any) -> None:
        """Read a layer whose tensors lie as they were loaded. Only its first load may leave it without a copy."""
        if self._projection is not None:
            with torch.inference_mode():
                for held, fresh in zip(self._projection._parts, self._read(linear)._parts, strict=True):
                    held.copy_(fresh)
        elif self._is_first_load:
            self._is_first_load = False
            try:
                self._require_room(linear)
                self._projection = self._read(linear)
            except Unsupported as reason:
                self._refusal = type(reason), str(reason)
                logger.info("tilestep keeps no copy of %s: %s", linear.prefix, reason)

    def _read(self, linear: Any) -> Projection:
        format, matrix = self._storage.format, Matrix(linear.output_size_per_partition, linear.input_size_per_partition)
        parts: list[Tensor] = []
        for name, convert in self._storage.parts.items():
            loaded = getattr(linear, name).data
            parts.append((convert(loaded, matrix) if convert else loaded).clone(memory_format=torch.contiguous_format))
        projection = Projection._of(format, parts, matrix.k, None)
        format.check_scales("its weight", parts[1])
        return projection

    def _require_room(self, linear: Any) -> None:
        """All of the model's weights have been allocated by now, and the cache will get what is left."""
        loaded = [getattr(linear, name) for name in self._storage.parts]
        if (device := loaded[0].device).type != "cuda":
            return
        cache, total = self._engine.cache_config, torch.cuda.get_device_properties(device).total_memory
        fixed = cache.kv_cache_memory_bytes
        budget = total - fixed if fixed else int(total * cache.resolved_gpu_memory_utilization)
        held = sum(each._tilestep_copy.nbytes for each in kernel_layout.copied)
        spare = budget - torch.cuda.memory_allocated(device) + held
        needed = _WORKING_BYTES + (0 if fixed else least_cache_bytes(self._engine))
        require_room_for_copies(held + sum(tensor.nbytes for tensor in loaded), spare, needed)


def least_cache_bytes(engine: Any) -> int:
    """A little more than vLLM asks of a cache: a block for each request, and room for the longest request.

    A block has a page for each attention layer, and a page is as large as a recurrent layer's states.
    """
    layers = engine.compilation_config.static_forward_context.values()
    states = [_state_bytes(layer) for layer in layers if hasattr(layer, "get_state_shape")]
    keys = [layer.num_kv_heads * _head_size(layer) for layer in layers if hasattr(layer, "num_kv_heads")]
    token_bytes = 2 * sum(keys) * engine.model_config.dtype.itemsize
    for_most = engine.scheduler_config.max_num_seqs * len(keys) * max(states, default=0)
    for_longest = engine.model_config.max_model_len * token_bytes + _STATES_OF_A_REQUEST * sum(states)
    return int(_PADDING * max(for_most, for_longest))


def _head_size(layer: Any) -> int:
    """Qwen4's sparse attention is no `Attention`, and has the second name."""
    return getattr(layer, "head_size", 0) or getattr(layer, "head_dim", 0)


def _state_bytes(layer: Any) -> int:
    pools = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in pools)


def keep_copy(linear: Any, storage: Storage) -> None:
    """Make each load of this layer fill a copy, which `copy_of` then gives."""
    linear._tilestep_copy = Copy(storage, symbols.CURRENT_CONFIG.get()())
    linear.quant_method.__class__ = _copying(linear.quant_method.__class__)
    kernel_layout.copied.add(linear)


def copy_of(linear: Any) -> Copy | None:
    return vars(linear).get("_tilestep_copy")


def drop_copy(linear: Any) -> None:
    if vars(linear).pop("_tilestep_copy", None) is not None:
        linear.quant_method.__class__ = type(linear.quant_method).__base__
        kernel_layout.copied.discard(linear)


@cache
def _copying(stock: Any) -> type:
    def process_weights_after_loading(self: Any, layer: Any) -> None:
        layer._tilestep_copy.fill(layer)
        stock.process_weights_after_loading(self, layer)

    return same_name_subclass(stock, {"process_weights_after_loading": process_weights_after_loading})
