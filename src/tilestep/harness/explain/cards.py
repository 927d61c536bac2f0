"""The cards that can be named, and this machine's."""

import torch

from tilestep._runtime.target import Target, kernel_target
from tilestep.integrations.common.policy import Card

_NVIDIA = {  # The architecture, the cores, and the shared memory that a program may have.
    "T4": (75, 40, 65536),
    "A100": (80, 108, 166912),
    "A10": (86, 72, 101376),
    "L4": (89, 58, 101376),
    "L40S": (89, 142, 101376),
    "RTX4090": (89, 128, 101376),
    "H20": (90, 78, 232448),
    "H100": (90, 132, 232448),
    "H200": (90, 132, 232448),
    "GH200": (90, 132, 232448),
    "B200": (100, 148, 232448),
    "GB200": (100, 152, 232448),
    "RTX5090": (120, 170, 101376),
}
CARDS = {
    **{name: Card("cuda", Target(name, "cuda", *sizes)) for name, sizes in _NVIDIA.items()},
    "MI300X": Card("rocm", Target("MI300X", "hip", "gfx942", 304, 65536, warp_size=64), has_fnuz_fp8=True),
    "CPU": Card("cpu"),
}


def card_named(name: str) -> Card:
    """Case and spaces do not matter, and neither does the maker's name."""
    key = name.upper().replace(" ", "").replace("-", "").removeprefix("NVIDIA").removeprefix("AMD")
    if key not in CARDS:
        raise ValueError(f"--card is {name!r}; expected one of {', '.join(CARDS)}")
    return CARDS[key]


def default_card() -> Card:
    """This machine's first card, or an H100 if it has none."""
    if not torch.cuda.is_available() or (target := kernel_target(None, torch.device("cuda", 0))) is None:
        return CARDS["H100"]
    return Card("rocm" if target.vendor == "hip" else "cuda", target, has_fnuz_fp8=target.arch == "gfx942")
