"""What can be wrong with a kernel that Ascend's compiler accepts. Each check returns a description, or nothing."""

import re

from tilestep._runtime.target import UNIFIED_BUFFER

_GLOBAL_ELEMENT = re.compile(r"memref\.(load|store) .*address_space<gm>")
_GLOBAL_TRANSFER = re.compile(r"func\.call @(load_gm|nd2nz)\w+\(")


def failure(kernel):
    """The compiler ends by looking for `hivmc`, so that error alone means success."""
    errors = [line for line in kernel.log.splitlines() if "error" in line.lower() and "hivmc" not in line]
    errors = [line for line in errors if "Failed to run BiShengIR pipeline" not in line]
    if errors or not kernel.hivm or "hivmc" not in kernel.log:
        return "it does not compile: " + "\n".join(errors or [kernel.log])[:600]


def overflow(kernel):
    """On an overflow the compiler tries again with its optimisations off."""
    if "retrying compilation" in kernel.log and kernel.hivm:
        return "it fits on-chip memory only on a retry"
    if "overflow" in kernel.log or kernel.on_chip.get("ub", 0) > UNIFIED_BUFFER:
        return "it overflows on-chip memory"


def _masked_accesses(ttir):
    """Loads with a second operand, and stores with a third."""
    value = r"%[\w#]+"
    return len(re.findall(rf"tt\.load {value}, {value}|tt\.store {value}, {value}, {value}", ttir))


def lost_masks(kernel):
    assert kernel.masked_ttir, "the mask pass did not run"
    if lost := _masked_accesses(kernel.ttir) - _masked_accesses(kernel.masked_ttir):
        return f"it loses {lost} of its masks"
    # A later pass turns a scalar's mask into a selection, after the access.
    if scalars := _masked_accesses("\n".join(line for line in kernel.ttir.splitlines() if "tensor<" not in line)):
        return f"it loses the masks of {scalars} scalar accesses"


def _loops(hivm):
    """The header and the body of every counted loop."""
    lines = hivm.splitlines()
    for number, line in enumerate(lines):
        if re.search(r"\bscf\.for\b", line):
            closing = " " * (len(line) - len(line.lstrip())) + "}"
            end = next(later for later in range(number + 1, len(lines)) if lines[later].startswith(closing))
            yield line, "\n".join(lines[number + 1 : end + 1])


def scalar_loops(kernel):
    """A loop that the compiler made of an access, or one that reads scalars and brings in no vector.

    A bisection is a `while` loop, and takes a logarithm of steps.
    """
    loops = list(_loops(kernel.hivm))
    for header, body in loops:
        if "ExtractedLoadOrStore" in body.splitlines()[-1] and "address_space<gm>" in body:
            return f"it loops over the elements of an access: {header.strip()}"
    for header, body in loops:
        if _GLOBAL_ELEMENT.search(body) and not _GLOBAL_TRANSFER.search(body):
            return f"it loops over elements of global memory: {header.strip()}"


def locks(kernel):
    if re.search(r"sync_block_(un)?lock\b(?!>)", kernel.linalg + kernel.hivm):
        return "it holds a lock"


def findings(kernel):
    if broken := overflow(kernel) or failure(kernel):
        return [broken]
    return [found for check in (lost_masks, scalar_loops, locks) if (found := check(kernel))]
