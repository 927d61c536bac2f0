#!/usr/bin/env bash
# serving_figures.sh FOLDER [RUN]...: take the serving tables of docs/performance.md, on a card with 80 GB or more.
# With vLLM, the runs are fp8 and fp8-drafts, which are the default, and fp8-no-ring. With SGLang, they are sglang and
# sglang-ring. Each stores its results and its servers' logs in FOLDER. OPTIONS has further options for serve-bench.
set -euo pipefail
folder=$1
shift
(($#)) || set -- fp8 fp8-drafts
mkdir -p "$folder"

vllm=(
    --gpu-memory-utilization 0.05 --kernel-config '{"enable_flashinfer_autotune": false, "enable_jit_warmup": false}'
)
sglang=(
    --cuda-graph-bs-prefill 64 128 256 512 1024 2048 2560 4096 8192 --max-total-tokens 100000
    --disable-flashinfer-autotune --attention-backend triton --sampling-backend pytorch
)
for run; do
    case $run in
        # This cache holds 256 requests' states, with ReplaySSM's rings.
        fp8) own=(-- --use-replayssm --kv-cache-memory-bytes 28500000000 "${vllm[@]}") ;;
        fp8-no-ring) own=(
            --load single --load few -- --no-use-replayssm --max-num-seqs 4 --cudagraph-capture-sizes 1 2 4 64 256
            --kv-cache-memory-bytes 2000000000 "${vllm[@]}"
        ) ;;
        fp8-drafts) own=(--drafts 3 -- --use-replayssm --kv-cache-memory-bytes 20000000000 "${vllm[@]}") ;;
        sglang) own=(
            --engine sglang --same-flags --load short --load single --load few --load chat --load long --
            --cuda-graph-bs-decode 1 4 16 32 40 --max-mamba-cache-size 320 "${sglang[@]}"
        ) ;;
        sglang-ring) own=(
            --engine sglang --same-flags -- --enable-linear-replayssm --disable-radix-cache
            --cuda-graph-bs-decode 1 4 16 32 40 128 256 --max-mamba-cache-size 260 "${sglang[@]}"
        ) ;;
        *) echo "no such run: $run" >&2 && exit 2 ;;
    esac
    # shellcheck disable=SC2086
    python -m tilestep serve-bench qwen3.5-35b --format fp8_block ${OPTIONS:-} \
        --json "$folder/$run.json" --logs "$folder/$run" "${own[@]}"
done
