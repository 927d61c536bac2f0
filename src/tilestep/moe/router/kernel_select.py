"""The top-k turns logits into each token's experts and their weights, on GPUs and on Ascend.

Choices are compared as int32 keys that have the floats' order. An integer maximum over a warp is one instruction on
NVIDIA, and the lowest key is free to mark a lane that is padding, in a dropped group, or taken already. So even a
choice of minus infinity comes before those.
"""

import triton
import triton.language as tl

from tilestep._device.indexing import grid_stride_range
from tilestep._device.math import sigmoid
from tilestep._device.pdl import pdl_wait_then_release

_EXCLUDED = tl.constexpr(-(2**31))
_MAGNITUDE = tl.constexpr(2**31 - 1)
_WARP_LANES = tl.constexpr(128)  # The fp32 values that a warp loads at once.


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Turn a float's bits into its key, or back."""
    return bits ^ ((bits >> 31) & _MAGNITUDE)


@triton.jit
def _key_of(values: tl.tensor) -> tl.tensor:
    return _flip_negatives(values.to(tl.int32, bitcast=True))


@triton.jit
def _value_of(keys: tl.tensor) -> tl.tensor:
    return _flip_negatives(keys).to(tl.float32, bitcast=True)


@triton.jit
def _best(keys: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return each row's largest key, the first lane that holds it, and a mask of that lane."""
    lanes = tl.arange(0, keys.shape[1])[None, :]
    largest = tl.max(keys, 1)
    lane = tl.min(tl.where(keys == largest[:, None], lanes, keys.shape[1]), 1)
    return largest, lane, lanes == lane[:, None]


@triton.jit
def _drop_groups(
    keys: tl.tensor, GROUPS_BLOCK: tl.constexpr, TOPK_GROUPS: tl.constexpr, TWO: tl.constexpr
) -> tl.tensor:
    """Exclude all but the best groups. A group scores its best choice or, with TWO, the sum of its two best."""
    rows: tl.constexpr = keys.shape[0]
    grouped = tl.reshape(keys, [rows * GROUPS_BLOCK, keys.shape[1] // GROUPS_BLOCK])
    scores, _, is_best = _best(grouped)
    if TWO:
        second = tl.max(tl.where(is_best, _EXCLUDED, grouped), 1)
        scores = tl.where(scores == _EXCLUDED, _EXCLUDED, _key_of(_value_of(scores) + _value_of(second)))
    scores = tl.reshape(scores, [rows, GROUPS_BLOCK])
    kept = tl.zeros([rows, GROUPS_BLOCK], tl.int32)
    for _count in range(TOPK_GROUPS):
        _largest, _group, is_next = _best(scores)
        scores, kept = tl.where(is_next, _EXCLUDED, scores), tl.where(is_next, 1, kept)
    return tl.reshape(tl.where(tl.reshape(kept, [rows * GROUPS_BLOCK, 1]) != 0, grouped, _EXCLUDED), keys.shape)


@triton.jit
def _load_in_pieces(
    row_ptrs: tl.tensor,
    live: tl.tensor,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    START: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Load LANES of each row's COUNT values. Loaded whole, a long row would be spread over several warps."""
    if LANES <= _WARP_LANES or row_ptrs.shape[0] == 1:
        lanes = tl.arange(START, START + LANES)[None, :]
        values = tl.load(row_ptrs + lanes.to(tl.int64) * STRIDE, mask=live & (lanes < COUNT), other=0.0)
    else:
        halves = tl.join(
            _load_in_pieces(row_ptrs, live, STRIDE, COUNT, START, LANES // 2),
            _load_in_pieces(row_ptrs, live, STRIDE, COUNT, START + LANES // 2, LANES // 2),
        )
        values = tl.reshape(tl.permute(halves, (0, 2, 1)), [row_ptrs.shape[0], LANES])
    return values


@triton.jit
def _load_lanes(
    ptr: tl.tensor,
    rows: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load a value for each expert, [BLOCK_M, lanes] in fp32, with zeros in the padding and past the first `rows`."""
    if GROUPS == 1 or GROUP_SIZE == SIZE_BLOCK:
        down = tl.arange(0, BLOCK_M)[:, None]
        values = _load_in_pieces(
            ptr + down * ROW_STRIDE, down < rows, STRIDE, GROUPS * GROUP_SIZE, 0, GROUPS_BLOCK * SIZE_BLOCK
        )
    else:
        down, groups = tl.arange(0, BLOCK_M)[:, None, None], tl.arange(0, GROUPS_BLOCK)[None, :, None]
        within = tl.arange(0, SIZE_BLOCK)[None, None, :]
        ptrs = ptr + down * ROW_STRIDE + groups.to(tl.int64) * (GROUP_SIZE * STRIDE) + within.to(tl.int64) * STRIDE
        values = tl.load(ptrs, mask=(down < rows) & (groups < GROUPS) & (within < GROUP_SIZE), other=0.0)
        values = tl.reshape(values, [BLOCK_M, GROUPS_BLOCK * SIZE_BLOCK])
    return values.to(tl.float32)


@triton.jit
def choose_experts(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    num_tokens: tl.int32,
    routed_if: tl.int32,
    scale: tl.float32,
    mask_stride: tl.int64,
    BIAS_STRIDE: tl.constexpr,
    CORRECTION_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOPK_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    SLOTS_BLOCK: tl.constexpr,
    job: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Return the ids and weights of a job's BLOCK_M tokens, by taking the best remaining lane TOP_K times.

    Each group is padded to SIZE_BLOCK lanes. With 3 groups of 20 experts there are 4 x 32 lanes, and lane 33 is
    expert 21. A token is routed if its entry in the mask is `routed_if`. A negative `mask_stride` stands for
    a mask of ones. A routed token with a NaN among its choices takes experts 0 to TOP_K - 1, with NaN weights.
    """
    experts: tl.constexpr = GROUPS * GROUP_SIZE
    down, lanes = tl.arange(0, BLOCK_M), tl.arange(0, GROUPS_BLOCK * SIZE_BLOCK)[None, :]
    slots = tl.arange(0, SLOTS_BLOCK)[None, :]
    real = (lanes < GROUPS * SIZE_BLOCK) & (lanes & (SIZE_BLOCK - 1) < GROUP_SIZE)
    first, rows = tl.cast(job * BLOCK_M, tl.int64), num_tokens - job * BLOCK_M
    masked = tl.where(mask_stride >= 0, rows, 0)
    flags = tl.load(mask_ptr + (first + down.to(tl.int64)) * mask_stride, mask=down < masked, other=1)
    active = (flags != 0).to(tl.int32) == routed_if
    logits = tl.zeros([BLOCK_M, GROUPS_BLOCK * SIZE_BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        corner = logits_ptr + (split * tl.cast(num_tokens, tl.int64) + first) * experts
        logits += _load_lanes(corner, rows, experts, 1, GROUPS, GROUP_SIZE, BLOCK_M, GROUPS_BLOCK, SIZE_BLOCK)
    if bias_ptr is not None:
        logits += _load_lanes(bias_ptr, 1, 0, BIAS_STRIDE, GROUPS, GROUP_SIZE, 1, GROUPS_BLOCK, SIZE_BLOCK)
    if SOFTMAX:
        logits = tl.where(real, logits, float("-inf"))
        scores = tl.exp(logits - _value_of(tl.max(_key_of(logits), 1))[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = sigmoid(logits, False)
    choices = scores
    if correction_ptr is not None:
        choices += _load_lanes(correction_ptr, 1, 0, CORRECTION_STRIDE, GROUPS, GROUP_SIZE, 1, GROUPS_BLOCK, SIZE_BLOCK)
    ordered = tl.max(choices.to(tl.int32, bitcast=True) & _MAGNITUDE, 1)[:, None] <= 0x7F800000  # No NaN.
    keys = tl.where(real, _key_of(choices), _EXCLUDED)
    if GROUPS > 1:
        keys = _drop_groups(keys, GROUPS_BLOCK, TOPK_GROUPS, correction_ptr is not None)

    ids, weights = tl.zeros([BLOCK_M, SLOTS_BLOCK], tl.int32), tl.zeros([BLOCK_M, SLOTS_BLOCK], tl.float32)
    for slot in range(TOP_K):
        key, lane, is_best = _best(keys)
        if correction_ptr is not None:
            key = tl.max(tl.where(is_best, _key_of(scores), 0), 1)
        keys = tl.where(is_best, _EXCLUDED, keys)
        ids = tl.where(slots == slot, lane[:, None], ids)
        weights = tl.where(slots == slot, _value_of(key)[:, None], weights)
    if GROUPS > 1 and GROUP_SIZE != SIZE_BLOCK:
        ids -= ids // SIZE_BLOCK * (SIZE_BLOCK - GROUP_SIZE)
    if RENORMALIZE:
        weights /= tl.sum(weights, 1)[:, None] + 1e-20
    ids, weights = tl.where(ordered, ids, slots), tl.where(ordered, weights * scale, float("nan"))
    return tl.where(active[:, None], ids, -1), tl.where(active[:, None], weights, 0.0)


@triton.jit
def router_select(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    jobs: tl.int32,
    num_tokens: tl.int32,
    routed_if: tl.int32,
    scale: tl.float32,
    mask_stride: tl.int64,
    BIAS_STRIDE: tl.constexpr,
    CORRECTION_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOPK_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    SLOTS_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    down, slots = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, SLOTS_BLOCK)[None, :]
    pdl_wait_then_release(PDL)
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        ids, weights = choose_experts(
            logits_ptr, bias_ptr, correction_ptr, mask_ptr, num_tokens, routed_if, scale, mask_stride, BIAS_STRIDE,
            CORRECTION_STRIDE, SPLITS, GROUPS, GROUP_SIZE, TOPK_GROUPS, TOP_K, SOFTMAX, RENORMALIZE, BLOCK_M,
            GROUPS_BLOCK, SIZE_BLOCK, SLOTS_BLOCK, job,
        )  # fmt: skip
        first, rows = tl.cast(job * BLOCK_M, tl.int64), num_tokens - job * BLOCK_M
        places, mask = down * TOP_K + slots, (down < rows) & (slots < TOP_K)
        tl.store(ids_ptr + first * TOP_K + places, ids, mask=mask)
        tl.store(weights_ptr + first * TOP_K + places, weights, mask=mask)
