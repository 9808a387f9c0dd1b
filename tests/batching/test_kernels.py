"""Every batching rule against the runtime's kernel for its op, with one row poisoned."""

import onnx
import pytest

from batching.differential import Case, check_case, check_op
from batching.generators import GENERATORS
from batching.generators.programs import REFUSED
from opserve.batching.rules.table import rules_for
from opserve.batching.step import Step

# Their rules turn on their attributes, or on what a mask has left in the padding.
MANY_MODES = {"Resize": 60, "Upsample": 15, "Slice": 20, "BatchNormalization": 12}
IGNORE_PADDING = """
    Attention CumSum Einsum Gather LogSoftmax MatMul MeanPool MultiHeadAttention ReduceL2
    ReduceLogSumExp ReduceMax ReduceMin ReduceSum Slice Softmax
"""


def each_op(keys):
    return pytest.mark.parametrize("key", keys, ids=lambda key: ".".join(filter(None, key)))


def test_every_rule_has_a_generator():
    ours = {key for key in rules_for(onnx.ModelProto()) if key[0] != "user"}
    assert ours == GENERATORS.keys() | REFUSED.keys()


@each_op(GENERATORS)
def test_a_poisoned_row_reaches_no_other(key):
    wanted = MANY_MODES.get(key[1], 4)
    assert check_op(key, GENERATORS[key], wanted, 40 * wanted) == wanted, "too few were judged batchable"


@each_op(GENERATORS)
def test_a_long_text_changes_no_other(key):
    if key[1] in IGNORE_PADDING.split():
        assert check_op(key, GENERATORS[key], 5, 1500, padded=True) == 5, "too few were judged batchable"
    else:
        check_op(key, GENERATORS[key], 1, 4, padded=True)


@each_op(REFUSED)
def test_an_op_that_mixes_rows_is_refused(key):
    assert check_case(Case(key, REFUSED[key], 0, False)) is False


@pytest.mark.parametrize(("op", "seed", "padded"), [("Attention", 479, True), ("Pad", 32, False)])
def test_a_rare_draw_that_mixes_rows_is_refused(op, seed, padded):
    """A causal Attention with key lengths and padded queries, and a Pad with all axes out of order."""
    assert check_case(Case(("", op), GENERATORS["", op], seed, padded)) is False


def test_a_rule_that_follows_the_definition_is_caught(monkeypatch):
    """By its definition, Resize leaves alone an axis whose scale is 1."""
    across = Step.across
    monkeypatch.setattr(
        Step, "across", lambda step, sizes, verb, **rest: "NaN" in verb or across(step, sizes, verb, **rest)
    )
    with pytest.raises(AssertionError, match="the rows of"):
        check_op(("", "Resize"), GENERATORS["", "Resize"], MANY_MODES["Resize"], 1000)


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True])
@each_op(GENERATORS)
def test_many_more(key, padded):
    check_op(key, GENERATORS[key], 10 * MANY_MODES.get(key[1], 20), 2000, padded=padded)
