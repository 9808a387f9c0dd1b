"""Counts the tokens of a request's texts in a worker, before the server decides what runs together."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import onnx
from onnx import helper

from opserve.codecs._compiled import size_in_bytes
from opserve.graph.traversal import names_read, used_nodes
from opserve.ipc.channel import Channel
from opserve.ipc.messages import CountTokens, LoadModel, TokenCounts, Tokens
from opserve.worker.session import Session
from opserve_ops.declarations import OPSERVE_DOMAIN
from opserve_ops.tokenizing import joined, shared_encoder

COUNTING_THREADS = 2  # one is for short requests, so that they never wait behind a long one
_SHORT_BYTES = 32 << 10


def find_counter(job: LoadModel, model: onnx.ModelProto) -> "TokenCounter | None":
    """For a model with one Tokenize node, and no large weights before it."""
    nodes = [node for node in model.graph.node if (node.domain, node.op_type) == (OPSERVE_DOMAIN, "Tokenize")]
    if len(nodes) != 1:
        return None
    front = _front_of(model, nodes[0])
    if any(tensor.external_data for tensor in front.graph.initializer):
        return None
    return TokenCounter(job, nodes[0], front)


class TokenCounter:
    def __init__(self, job: LoadModel, node: onnx.NodeProto, front: onnx.ModelProto) -> None:
        """`front` gives the node's inputs."""
        self.inputs = tuple(port.name for port in front.graph.input)
        self._operands = list(node.input)
        self._front = Session(job, front, 1, lambda _: front.SerializeToString())
        attributes = {attribute.name: attribute for attribute in node.attribute}
        limit = attributes["max_length"].i if "max_length" in attributes else 0
        self._encoder = shared_encoder(attributes["tokenizer"].s.decode(), limit)
        self._short, self._long = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def answer(self, question: CountTokens, channel: Channel) -> None:
        """Later, so that the worker goes on listening."""
        pool = self._short if size_in_bytes(question.inputs) <= _SHORT_BYTES else self._long
        pool.submit(lambda: channel.send(TokenCounts(question.number, self._count(question))))

    def _count(self, question: CountTokens) -> Tokens | None:
        """None for input that the model refuses, since its run explains that better."""
        with contextlib.suppress(Exception):
            values = self._front.run(question.inputs)
            counts, cut = self._encoder.count(joined(*map(values.get, self._operands)))
            return Tokens(counts, cut, self._encoder.limit)
        return None


def _front_of(model: onnx.ModelProto, node: onnx.NodeProto) -> onnx.ModelProto:
    """The part of the graph that leads to the node."""
    wanted = list(dict.fromkeys(filter(None, node.input)))
    nodes = used_nodes(model.graph, wanted)
    read = {*wanted, *(name for each in nodes for name in names_read(each))}
    graph = helper.make_graph(
        nodes,
        "front",
        [port for port in model.graph.input if port.name in read],
        [helper.make_tensor_value_info(name, onnx.TensorProto.STRING, None) for name in wanted],
        [tensor for tensor in model.graph.initializer if tensor.name in read],
    )
    front = helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
    )
    front.metadata_props.extend(model.metadata_props)  # which hold its kernels
    return front
