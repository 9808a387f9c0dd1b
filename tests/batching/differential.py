"""Checks the batching rules against the runtime's kernels, by poisoning one row of a batch.

A generator draws a graph around one op. Any of its axes may be chosen as the batch, and another as padded
by Tokenize. Wherever the analysis follows the batch to a result, the other rows must get what they get
alone, both as the graph is written and as the runtime optimises it.
"""

import contextlib
import json
import zlib

import numpy as np
import onnx
import onnxruntime

from batching.drafts import Draft
from batching.truth import check_runs, claims_about, literal_session, merge, row_ranges
from opserve_ops import registry
from support.models import OPSETS, oracle

_VOCABULARY = ["[PAD]", "a", "b", "c", "d", "nan", "inf", "ninf", "max", "min"]
_ORDINARY, _POISONS = _VOCABULARY[1:5], _VOCABULARY[5:]
_MAGNIFY_ROUNDING = {"BitCast", "InstanceNormalization", "MeanVarianceNormalization"}
_REFUSE_NAN = {"Binarizer"}  # which a wrong mask can leave in the padding
TOKENIZER = json.dumps(
    {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {
            "type": "WordPiece",
            "vocab": {word: number for number, word in enumerate(_VOCABULARY)},
            "unk_token": "a",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 9,
        },
    }
)


class Case:
    """One draft, with the batch on one of its axes. `usable` is false if it has no axes that suit."""

    def __init__(self, key, generator, seed, padded):
        self.rng = np.random.default_rng([zlib.crc32("".join(key).encode()), seed, padded])
        draft = self.draft = Draft(*key, self.rng)
        results = generator(draft)
        self.results = [results] if isinstance(results, str) else results
        # A generator may draw several inputs, and then use one.
        draft.tensors = [tensor for tensor in draft.tensors if tensor.name in draft.used]
        self.batch = self._choose(self._letters())
        self.padded = self._choose(self._letters(beside=self.batch)) if padded and self.batch else None
        self.usable = bool(self.padded if padded else self.batch)
        if self.usable:
            self.model = self._build()

    def _letters(self, beside=None):
        shapes = [tensor.dims for tensor in self.draft.tensors]
        letters = dict.fromkeys(
            dim for dims in shapes for dim in dims if isinstance(dim, str) and dim != beside
        )
        return [
            letter
            for letter in letters
            if all(
                dims.count(letter) == 1 and (not beside or beside in dims)
                for dims in shapes
                if letter in dims
            )
        ]

    def _choose(self, letters):
        return self.draft.pick([*letters, *letters[:1] * 2]) if letters else None

    def _build(self):
        g, ports = self.draft, []
        last, g.nodes = g.nodes, []
        self.inputs = {}
        if self.padded:
            ports.append(onnx.helper.make_tensor_value_info("text", onnx.TensorProto.STRING, ["N"]))
            tokens = g.add("Tokenize", "text", outputs=2, domain="ai.opserve", tokenizer=TOKENIZER)
        symbolic = {letter for letter in self._letters() if self.rng.random() < 0.3}
        for tensor in g.tensors:
            leading = [letter for letter in (self.batch, self.padded) if letter in tensor.dims]
            others = [axis for axis, dim in enumerate(tensor.dims) if dim not in leading]
            shape = [g.size(tensor.dims[axis]) for axis in others]
            if not leading:
                g.constants.append(onnx.numpy_helper.from_array(np.asarray(tensor.draw(shape)), tensor.name))
                continue
            if len(leading) == 2:
                source = self._embed(tensor, shape, *tokens)
            else:
                source = f"{tensor.name}_rows"
                self.inputs[source] = tensor, shape
                kind = onnx.helper.np_dtype_to_tensor_dtype(tensor.draw([1]).dtype)
                dims = (d if d in symbolic else g.size(d) for d in (tensor.dims[axis] for axis in others))
                ports.append(onnx.helper.make_tensor_value_info(source, kind, ["N", *dims]))
            order = np.argsort([*map(tensor.dims.index, leading), *others]).tolist()
            g.nodes.append(onnx.helper.make_node("Transpose", [source], [tensor.name], perm=order))
        outputs = [onnx.ValueInfoProto(name=name) for name in self.results]
        graph = onnx.helper.make_graph([*g.nodes, *last], g.op, ports, outputs, g.constants)
        versions = {**OPSETS, "": g.opset, "ai.onnx.ml": 5 if g.op == "TreeEnsemble" else 3}
        imports = [onnx.helper.make_opsetid(*entry) for entry in versions.items()]
        return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)

    def _embed(self, tensor, shape, ids, mask):
        """Looks each token up in a table, and perhaps masks the padding, rightly or not."""
        g = self.draft
        if tensor.mask:
            return g.add("Gather", np.stack([np.full(shape, value) for value in tensor.mask]), mask)
        table = tensor.draw([len(_VOCABULARY), *shape])
        if table.dtype.kind != "f":
            return g.add("Gather", table, ids)
        for word in _POISONS:
            table[_VOCABULARY.index(word)] = _poison(word, table.dtype)
        if g.op in _MAGNIFY_ROUNDING:
            return g.add("Gather", table, ids)
        column = g.add("Reshape", mask, [0, 0, *[1] * len(shape)])
        return _masked(g, g.add("Gather", table, ids), column, table.dtype)

    def request(self, rows):
        feeds = {name: tensor.draw([rows, *shape]) for name, (tensor, shape) in self.inputs.items()}
        if self.padded:
            texts = (" ".join(self.rng.choice(_ORDINARY, self.rng.integers(1, 5))) for _ in range(rows))
            feeds["text"] = np.array(list(texts), object)
        return feeds

    def poisoned(self, word):
        """One row, in which all or half of the values of some inputs are extreme."""
        feeds = self.request(1)
        names = [name for name, (tensor, _) in self.inputs.items() if tensor.poisonable]
        for name in self.draft.either(names, [self.draft.pick(names)]) if names else ():
            array = feeds[name]
            array[self.rng.random(array.shape) < self.draft.either(0.5, 1)] = _poison(word, array.dtype)
        if self.padded:
            feeds["text"][0] = " ".join([word] * 7)
        return feeds


def _poison(word, dtype):
    if dtype.kind == "f":
        largest = np.finfo(dtype).max
        return {"nan": np.nan, "inf": np.inf, "ninf": -np.inf, "max": largest, "min": -largest}[word]
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return {"nan": 0, "inf": 100, "ninf": max(-1, limits.min), "max": limits.max, "min": limits.min}[word]
    return word == "max" if dtype.kind == "b" else {"nan": "", "inf": "# # #"}.get(word, "rain a cat " * 9)


def _masked(g, data, mask, dtype):
    def number(value):
        return np.array(value, dtype)

    def added():
        return g.add("Add", data, g.add("Mul", g.add("Sub", number(1), weights), number(-1e4)))

    def filled():
        return g.add("Where", g.add("Cast", mask, to=9), data, number(g.either(0, 1, -1e4, 1e4, -np.inf)))

    weights = g.add("Cast", mask, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))
    before = g.either(None, None, None, "Relu", "Sigmoid", "Neg")
    data = g.add(before, data) if before else data
    ways = [lambda: data, added, filled, filled, *[lambda: g.add("Mul", data, weights)] * 3]
    ways.append(lambda: g.add("Mul", g.add(g.either("Div", "Add"), data, weights), weights))
    ways.append(lambda: g.add("Mul", g.add("Div", data, weights), weights))
    after = g.either(*[None] * 8, "Exp", "Tanh", "Neg", "Abs", "Cos", "Log")
    masked = g.pick(ways)()
    if after == "Log":  # kernels treat a row's own NaN differently in a vector and in the rest after it
        masked = g.add("Abs", masked)
    return g.add(after, masked) if after else masked


def _sessions(model):
    literal, optimised = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    optimised.intra_op_num_threads, optimised.log_severity_level = 1, 4
    if any(node.domain == "ai.opserve" for node in model.graph.node):
        registry.register(literal, model)
        registry.register(optimised, model)
    yield literal_session(model, literal)
    yield onnxruntime.InferenceSession(model.SerializeToString(), optimised, ["CPUExecutionProvider"])


def check_case(case):
    """True if the analysis followed the batch and the runs agree; False if it refused; None if invalid."""
    model, batched = case.model, {port.name for port in case.model.graph.input}
    claims = {name: claim for name, claim in claims_about(model, batched).items() if name in case.results}
    if not any(claim.varies and not claim.leak for claim in claims.values()):
        return False
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in claims)
    first, middle, last = (case.request(rows) for rows in (1, 1, case.draft.either(2, 2, 7, 66)))
    spans = row_ranges([first, middle, last], batched)
    try:
        runs = [(s, {spans[0]: oracle(s, first), spans[2]: oracle(s, last)}) for s in _sessions(model)]
        oracle(runs[0][0], middle)
    except Exception as error:
        case.error = error
        return None
    padding_may_fail = case.padded and case.draft.op in _REFUSE_NAN
    for word in (None, *_POISONS):
        feeds = merge([first, case.poisoned(word) if word else middle, last], batched)
        for session, alone in runs:
            merged = None
            # Poison or padding may well fail a batch, and the server then runs its requests apart.
            with contextlib.suppress(*[Exception] if word or padding_may_fail else []):
                merged = oracle(session, feeds)
            if merged:
                check_runs(model, claims, feeds, merged, alone)
    return True


def check_op(key, generator, wanted, tries, *, padded=False):
    """Draws cases until `wanted` were judged batchable and run. Returns how many were."""
    passed = 0
    for seed in range(tries):
        case = Case(key, generator, seed, padded)
        try:
            passed += bool(case.usable and check_case(case))
        except Exception as error:
            error.add_note(f"Seed {seed}:\n{onnx.printer.to_text(case.model)[:4000]}")
            raise
        if passed == wanted:
            break
    return passed
