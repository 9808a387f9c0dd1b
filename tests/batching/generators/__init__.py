"""For each op with a batching rule, a function that draws a use of it into a `Draft` and names the results.

They know what the op accepts, and nothing of which axes it mixes. Now and then one draws a use that the
runtime refuses, which is skipped.
"""

from batching.generators import along_axes, classical, elementwise, layers, moving, programs

_FAMILIES = (along_axes, classical, elementwise, layers, moving, programs)
GENERATORS = {key: generator for family in _FAMILIES for key, generator in family.GENERATORS.items()}
