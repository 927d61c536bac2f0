"""Count how often `shortlist_logits` picks the exact head's token, for a real model's head on real text.

The model comes from the Hugging Face hub or a folder. Without files, the text is what Python itself ships: half is
its language reference, and half the source of `argparse`. It exits with 1 below 99.5%.
"""

import argparse
import inspect
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilestep import ShortlistHead, shortlist_logits

WINDOW, LEAST_AGREEMENT = 512, 0.995


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8 texts, which share the tokens equally")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--tokens", type=int, default=10_240)
    parser.add_argument("--backend")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    texts = [path.read_text("utf-8") for path in options.files] or [
        "\n".join(topics.values()),
        inspect.getsource(argparse),
    ]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).eval()
    weight = model.get_output_embeddings().weight.bfloat16()
    head, wide, agreed, count = ShortlistHead.quantize(weight), weight.float(), 0, 0
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids[:, : options.tokens // len(texts)]
        for window in ids.to(device).split(WINDOW, 1):
            x = model.base_model(window).last_hidden_state[0].bfloat16()
            exact = (x.float() @ wide.t()).bfloat16()  # An engine's head gives bf16 too.
            agreed += int((shortlist_logits(x, head, backend=options.backend).argmax(1) == exact.argmax(1)).sum())
            count += len(x)
    print(f"{options.model}, a vocabulary of {len(weight):,}: {agreed:,} of {count:,} tokens agree, on {device}")
    return int(agreed < LEAST_AGREEMENT * count)


if __name__ == "__main__":
    sys.exit(main())
