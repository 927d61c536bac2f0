"""How finely x is rounded, and what that adds to the bound on a rough logit."""

# x is rounded to two int8 numbers, of which the second counts in this many parts of the first one's step.
FINE_STEPS = 254


def rounding_share(hidden: int) -> float:
    """By Cauchy and Schwarz, a row's rounding moves its logit by at most |x| times the length of its errors.

    A radius adds this share of the row's length, for the rounding of x and that of a sum in fp32 in any order.
    """
    return hidden**0.5 / (127 * (2 * FINE_STEPS - 8)) + (hidden + 8) * 2**-23
