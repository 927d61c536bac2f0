"""A rehearsal is a run of our layers that serves no request, as in the self-check.

It counts nothing, and it compiles only the sizes that it runs. So it leaves each layer's own warm-up still to come.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_open: list[object] = []  # torch.compile can trace a list, and no context variable.


def is_rehearsing() -> bool:
    return bool(_open)


@contextmanager
def rehearsal() -> Iterator[None]:
    """Rehearse only while the process serves no request."""
    _open.append(None)
    try:
        yield
    finally:
        _open.pop()
