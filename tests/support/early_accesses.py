"""Running the kernels of a card that has PDL in Triton's interpreter, and watching what they touch before they wait."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import interpreter_builder

from tilestep._device import pdl
from tilestep._runtime.launch import Pointer, Wait, pointers_in
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.plans import forget_plans
from tilestep._runtime.target import Target

# The interpreter's memory accesses, with the places of the addresses and the mask among their arguments.
_ACCESSES = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}


class BrokenDeclaration(AssertionError):
    pass


@contextmanager
def declarations_enforced():
    """Inside the block, a launch that does not keep to its `wait` and its `early` raises BrokenDeclaration."""
    build = Pipeline.build

    def build_watched(pipeline):
        pipeline.launches = [
            launch if launch.wait is Wait.NONE else replace(launch, kernel=_Watched(launch))
            for launch in pipeline.launches
        ]
        return build(pipeline)

    with (
        mock.patch.object(Target, "supports_pdl", True),
        mock.patch.object(Pipeline, "build", build_watched),
        mock.patch.object(tl, "inline_asm_elementwise", lambda *arguments, **options: None),  # Hints to the cache.
        mock.patch.multiple(pdl, gdc_wait=lambda: None, gdc_launch_dependents=lambda: None),
    ):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


class _Watched:
    """Stands in for a launch's kernel."""

    def __init__(self, launch):
        self.launch, self.arg_names = launch, launch.kernel.arg_names

    def __getitem__(self, grid):
        return lambda *arguments: self._run(grid, arguments)

    def _run(self, grid, arguments):
        waited, released_first, touched = set(), set(), [np.empty(0, np.uint64)]

        def release():
            released_first.update({interpreter_builder.grid_idx} - waited)

        def recorded(access, places):
            def record(*given):
                if interpreter_builder.grid_idx not in waited:
                    addresses, mask = np.broadcast_arrays(*(given[place].data for place in places))
                    touched.append(addresses[mask.astype(bool)])
                return access(*given)

            return record

        with ExitStack() as stack:
            steps = {"gdc_wait": lambda: waited.add(interpreter_builder.grid_idx), "gdc_launch_dependents": release}
            stack.enter_context(mock.patch.multiple(pdl, **steps))
            for name, places in _ACCESSES.items():
                access = recorded(getattr(interpreter_builder, name), places)
                stack.enter_context(mock.patch.object(interpreter_builder, name, access))
            self.launch.kernel[grid](*arguments)
        name = self.launch.kernel.__name__
        if not waited:
            raise BrokenDeclaration(f"{name} never waits, so it may end before the kernel ahead of it")
        if self.launch.wait is Wait.BEFORE_TRIGGER and waited <= released_first:
            raise BrokenDeclaration(f"{name} lets the next kernel start before it waits")
        if undeclared := self._undeclared(arguments, np.concatenate(touched)):
            raise BrokenDeclaration(f"{name} touches {', '.join(undeclared)} before it waits")

    def _undeclared(self, arguments, addresses):
        """The names of the arguments that hold these addresses, and that the launch's `early` lacks."""
        declared = {_key(region) for region in pointers_in(self.launch.early)}
        tensors = [
            each
            for name, value in zip(self.arg_names, arguments, strict=True)
            for each in _tensors_of(name, self.launch.args[name], value)
        ]
        for _, region, tensor in tensors:
            if _key(region) in declared:
                addresses = addresses[~_inside(tensor, addresses)]
        names = sorted({name for name, _, tensor in tensors if _inside(tensor, addresses).any()})
        # An address in no argument came from the table of a layer that has a tensor for each expert.
        return names or ["listed weights"] * (len(addresses) > 0 and not any(pointers_in(self.launch.early.weights)))


def _key(region):
    return region if region.operand is None else region.operand


def _tensors_of(name, planned, value):
    if isinstance(planned, Pointer):
        yield name, planned, value
    elif isinstance(planned, tuple):
        for field, *pair in zip(getattr(planned, "_fields", range(len(planned))), planned, value, strict=True):
            yield from _tensors_of(f"{name}.{field}", *pair)


def _inside(tensor, addresses):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    nbytes = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return (addresses >= tensor.data_ptr()) & (addresses < tensor.data_ptr() + nbytes)
