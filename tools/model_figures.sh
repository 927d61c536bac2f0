#!/usr/bin/env bash
# model_figures.sh FOLDER RUN...: time the models of docs/models.md in vLLM, with all that is served on request.
# A run is MODEL:FORMAT, such as qwen3.5-27b:all_int4, and may end in :RANKS for one rank of so many.
# OPTIONS has further options for serve-bench, such as --layers 8 or --drafts 3, and FLAGS has further flags for both
# servers. Tables that race_projections.py has saved in FOLDER/tuned are used.
set -euo pipefail
folder=$1
shift
mkdir -p "$folder"

for run; do
    IFS=: read -r model format ranks <<<"$run"
    name=${run//:/-}
    table=$folder/tuned/${format#all_}.json
    [[ -f $table ]] || table=${TILESTEP_TUNED:-}
    # shellcheck disable=SC2086
    TILESTEP_VLLM_BACKEND=triton TILESTEP_TUNED=$table python -m tilestep serve-bench "$model" --format "$format" \
        --rank-of "${ranks:-1}" --load single --load few --load chat --load long ${OPTIONS:-} \
        --json "$folder/$name.json" --logs "$folder/$name" -- --use-replayssm --max-num-seqs 32 \
        --kv-cache-memory-bytes 8000000000 --gpu-memory-utilization 0.05 ${FLAGS:-} \
        --kernel-config '{"enable_flashinfer_autotune": false, "enable_jit_warmup": false}'
done
