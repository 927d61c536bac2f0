"""Triton kernels for the serving step of hybrid mixture-of-experts LLMs. Importing touches no device and no Triton."""

from tilestep._core.checks import Unsupported
from tilestep._core.files import FileError
from tilestep._core.version import __version__
from tilestep._runtime.target import BackendError
from tilestep._runtime.tuned import load_tuned
from tilestep._warmup import warmup
from tilestep.kv.api import compute_slot_mapping
from tilestep.kv.attention.api import decode_attention
from tilestep.kv.block_tables import BlockTables
from tilestep.kv.rope.api import qk_norm_rope
from tilestep.linear.api import add_rms_norm, norm_linear
from tilestep.linear.projection import Projection
from tilestep.linear.screen.api import screened_logits
from tilestep.linear.screen.head import ScreenedHead
from tilestep.linear.shortlist.api import shortlist_logits
from tilestep.linear.shortlist.head import ShortlistHead
from tilestep.moe.api import fused_moe
from tilestep.moe.block.api import moe_block
from tilestep.moe.normed.api import norm_moe_block
from tilestep.moe.parallel.layer import ExpertParallelMoE
from tilestep.moe.parallel.operator import dispatch_gmm_combine_decode
from tilestep.moe.parallel.selector import CommChoice, CommMethod, select_comm_method
from tilestep.moe.parallel.windows import RankTimeout
from tilestep.moe.router.api import route
from tilestep.moe.router.router import Router
from tilestep.moe.weights import ExpertWeights
from tilestep.recurrent.conv.api import causal_conv1d_fn, causal_conv1d_update
from tilestep.recurrent.gated_delta.api import gated_delta_fn, gated_delta_update
from tilestep.recurrent.gated_delta.commit.api import gated_delta_commit
from tilestep.recurrent.gated_delta.ring.api import (
    gated_delta_ring_accept,
    gated_delta_ring_flush,
    gated_delta_ring_update,
)
from tilestep.recurrent.gated_delta.ring.state_ring import StateRing
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights

__all__ = [
    "BackendError",
    "BlockTables",
    "CommChoice",
    "CommMethod",
    "ExpertParallelMoE",
    "ExpertWeights",
    "FileError",
    "GatedDeltaWeights",
    "Projection",
    "RankTimeout",
    "Router",
    "ScreenedHead",
    "ShortlistHead",
    "StateRing",
    "Unsupported",
    "__version__",
    "add_rms_norm",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "compute_slot_mapping",
    "decode_attention",
    "dispatch_gmm_combine_decode",
    "fused_moe",
    "gated_delta_commit",
    "gated_delta_fn",
    "gated_delta_ring_accept",
    "gated_delta_ring_flush",
    "gated_delta_ring_update",
    "gated_delta_update",
    "load_tuned",
    "moe_block",
    "norm_linear",
    "norm_moe_block",
    "qk_norm_rope",
    "route",
    "screened_logits",
    "select_comm_method",
    "shortlist_logits",
    "warmup",
]
