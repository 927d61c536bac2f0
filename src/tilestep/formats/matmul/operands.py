"""Weights as a kernel's arguments."""

from typing import NamedTuple

from tilestep._runtime.launch import Fixed, Pointer


class PartArgs(NamedTuple):
    """One bank as a kernel argument. `locate` in `_device/addresses.py` explains the fields."""

    ptr: Pointer
    shared_ptr: Pointer | Fixed
    has_shared: Fixed  # Triton 3.6 cannot take the length of a tuple that holds a None.
    expert_stride: Fixed
    table_offset: Fixed
    row_stride: Fixed
    column_stride: Fixed
    aligned: Fixed


class WeightArgs(NamedTuple):
    """One projection as a kernel argument, with its parts in the order of the format's."""

    parts: tuple[PartArgs, ...]
    table_ptr: Pointer | None
    gate_rows: Fixed  # 0 unless the projection is gated.
    interleaved: Fixed
