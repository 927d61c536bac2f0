"""No module imports itself through others, even from inside a function."""

from graphlib import TopologicalSorter

import grimp


def test_there_is_no_import_cycle():
    """import-linter's `acyclic_siblings` judges whole packages, and misses a cycle through a package's `__init__`."""
    graph = grimp.build_graph("tilestep", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A CycleError lists the modules of the cycle.
    assert order.index("tilestep._runtime.programs") < order.index("tilestep._runtime.pipeline")
