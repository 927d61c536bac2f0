"""Count how often `shortlist_logits` picks the exact head's token, for a real model's head on real text.

The model comes from the Hugging Face hub or a folder. Without files, the text is what Python itself ships: half is
its language reference, and half the source of `argparse`. It exits with 1 below 99.5%. With `--screened`, it counts
the rows that `screened_logits` must read again, and exits with 1 if any of its best logits is not the exact head's.
"""

import argparse
import inspect
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilestep import ScreenedHead, ShortlistHead, screened_logits, shortlist_logits
from tilestep.linear.screen.torch_backend import rows_in_doubt

WINDOW, LEAST_AGREEMENT = 512, 0.995


def report_screened(states: list[torch.Tensor], weight: torch.Tensor, sizes: list[int], backend: str | None) -> int:
    """Two sums in fp32 may round to neighbouring bf16 values, so a best logit may differ by that much."""
    head, wide, wrong = ScreenedHead.quantize(weight), weight.float(), 0
    for top_k in sizes:
        counts = []
        for x in states:
            exact, ours = (x.float() @ wide.t()).topk(top_k), screened_logits(x, head, top_k, backend=backend)
            wrong += int((~torch.isclose(ours.gather(1, exact.indices).float(), exact.values, 2**-8, 1e-4)).sum())
            rough = x.float() @ head.codes.float().t() * head.scales
            counts.append(rows_in_doubt(x.float(), rough, head.radii, top_k, x.dtype).sum(1))
        rows = torch.cat(counts).float()
        print(f"top {top_k}: of {len(weight):,} rows, the median token has {rows.median():,.0f} in doubt, ", end="")
        print(f"the mean is {rows.mean():,.0f}, and the most {rows.max():,.0f}; {wrong} wrong logits so far")
    return int(wrong > 0)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8 texts, which share the tokens equally")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--tokens", type=int, default=10_240)
    parser.add_argument("--backend")
    parser.add_argument("--screened", type=int, nargs="+", metavar="TOP_K")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    texts = [path.read_text("utf-8") for path in options.files] or [
        "\n".join(topics.values()),
        inspect.getsource(argparse),
    ]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).eval()
    weight = model.get_output_embeddings().weight.bfloat16()
    windows = [
        window
        for text in texts
        for window in tokenizer(text, return_tensors="pt").input_ids[:, : options.tokens // len(texts)].split(WINDOW, 1)
    ]
    states = [model.base_model(window.to(device)).last_hidden_state[0].bfloat16() for window in windows]
    if options.screened:
        return report_screened(states, weight, options.screened, options.backend)
    head, wide, agreed, count = ShortlistHead.quantize(weight), weight.float(), 0, 0
    for x in states:
        exact = (x.float() @ wide.t()).bfloat16()  # An engine's head gives bf16 too.
        agreed += int((shortlist_logits(x, head, backend=options.backend).argmax(1) == exact.argmax(1)).sum())
        count += len(x)
    print(f"{options.model}, a vocabulary of {len(weight):,}: {agreed:,} of {count:,} tokens agree, on {device}")
    return int(agreed < LEAST_AGREEMENT * count)


if __name__ == "__main__":
    sys.exit(main())
