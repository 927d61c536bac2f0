#!/usr/bin/env bash
# serving_figures.sh FOLDER [plain|drafts]...: take the serving tables of docs/performance.md, on an 80 GB card.
# Each run stores its results and its servers' logs in FOLDER. OPTIONS has further options for serve-bench,
# and FLAGS has further flags for both servers, such as --use-replayssm.
set -euo pipefail
folder=$1
shift
(($#)) || set -- plain drafts
mkdir -p "$folder"

for run; do
    case $run in
        plain) own=() cache=28500000000 ;; # 256 requests' states, with ReplaySSM's rings.
        drafts) own=(--drafts 3) cache=20000000000 ;;
        *) echo "no such run: $run" >&2 && exit 2 ;;
    esac
    # shellcheck disable=SC2086
    python -m tilestep serve-bench qwen3.5-35b --format fp8_block "${own[@]}" ${OPTIONS:-} \
        --json "$folder/$run.json" --logs "$folder/$run" -- --kv-cache-memory-bytes "$cache" \
        --gpu-memory-utilization 0.05 ${FLAGS:-} \
        --kernel-config '{"enable_flashinfer_autotune": false, "enable_jit_warmup": false}'
done
