"""lint-imports is told to overlook imports under TYPE_CHECKING, so it would miss a circle made of those."""

import graphlib

import grimp
import pytest


@pytest.mark.parametrize("package", ["opserve_ops", "opserve.graph", "opserve.batching"])
def test_no_module_imports_itself_through_others(package):
    imports = grimp.build_graph(package.partition(".")[0], cache_dir=None)
    modules = imports.find_descendants(package)
    needs = {module: imports.find_modules_directly_imported_by(module) & modules for module in modules}
    assert any(needs.values())
    graphlib.TopologicalSorter(needs).prepare()  # its CycleError names the modules
