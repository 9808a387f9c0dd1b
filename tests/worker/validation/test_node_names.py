import onnx
from hypothesis import given
from hypothesis import strategies as st

from opserve.graph.names import name_nodes


@given(st.lists(st.sampled_from(["", "a", "a_1", "a_2", "Relu_0", "Relu_1", "Relu_1_"]), max_size=8))
def test_names_become_unique_and_the_first_holder_keeps_its_own(names):
    model = onnx.ModelProto()
    for name in names:
        model.graph.node.add(name=name, op_type="Relu")
    changed = name_nodes(model)

    result = [node.name for node in model.graph.node]
    assert len(set(result) - {""}) == len(names)
    assert all(result[names.index(name)] == name for name in names if name)
    assert changed == len(names) - len(set(names) - {""})
    assert name_nodes(model) == 0
