"""Integer arithmetic for launchers. Triton's own helpers cost microseconds a call on the host."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_pow2(value: int) -> int:
    """The smallest power of two that is at least `value`, and at least 1."""
    return 1 << max(value - 1, 0).bit_length()


def floor_pow2(value: int) -> int:
    """The largest power of two that is at most `value`, and at least 1."""
    return 1 << max(value.bit_length() - 1, 0)
