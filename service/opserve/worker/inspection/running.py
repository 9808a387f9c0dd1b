"""Runs a graph as it was uploaded, with every tensor as an output, as far as it gets."""

import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from opserve.codecs.values import Values
from opserve.errors import DeadlineExceeded, Problem
from opserve.graph.spec.ordering import run_order
from opserve.graph.traversal import names_read, nested_nodes
from opserve.ipc.messages import CPU, LoadModel
from opserve.worker.profiling.profiler import DATA_FOLDER
from opserve.worker.runtime_errors import explain_run_failure, known_cause
from opserve.worker.session import Session


@dataclass
class Outcome:
    nodes: list[onnx.NodeProto]  # that ran, in order
    values: Values
    widened: dict[str, str]  # the types of the tensors that NumPy cannot hold, and that came as FP32
    failed: tuple[onnx.NodeProto, Problem] | None = None


class GraphRunner:
    def __init__(self, job: LoadModel, model: onnx.ModelProto, seconds: float) -> None:
        """It changes `model`. `seconds` is the deadline of a run."""
        self._job = replace(job, providers=(CPU,), session_options={"graph_level": "off"})
        self._model, self._seconds = model, seconds
        copy = onnx.GraphProto(node=model.graph.node, output=model.graph.output)
        self._ports = {port.name: port for port in copy.output}
        links = [{"inputs": list(names_read(node)), "outputs": list(node.output)} for node in copy.node]
        self.nodes = [copy.node[at] for at in run_order(links, range(len(links)), lambda *_: None)]

    def run(self, inputs: Values) -> Outcome:
        """A run that fails gives no tensors, so it looks for the longest start of the graph that works."""
        best, failure, count, too_many = Outcome([], {}, {}), None, len(self.nodes), len(self.nodes) + 1
        while len(best.nodes) + 1 < too_many:
            outcome = self._run_first(count, inputs)
            if isinstance(outcome, Outcome):
                best = outcome
            else:
                failure, too_many = outcome, count
                # The runtime names a node inside a function as it likes, which leaves only halving.
                if (at := self._position_of(outcome.node)) is not None and len(best.nodes) <= at < count:
                    count, too_many = at, at + 1
                    continue
            count = (len(best.nodes) + too_many) // 2
        return replace(best, failed=(self.nodes[len(best.nodes)], failure) if failure else None)

    def _position_of(self, name: str | None) -> int | None:
        holders = (
            at for at, node in enumerate(self.nodes) if any(n.name == name for n in nested_nodes([node]))
        )
        return next(holders, None)

    def _run_first(self, count: int, inputs: Values) -> Outcome | Problem:
        nodes = self.nodes[:count]
        names = [name for node in nodes for name in node.output if name]
        session = self._open(nodes, names)
        widened = {name: kind.removeprefix("tensor(")[:-1] for name, kind in session.foreign_outputs.items()}
        copies = {name: f"{name} as FP32" for name in widened}
        if copies:
            del session
            casts = [
                onnx.helper.make_node("Cast", [a], [b], to=onnx.TensorProto.FLOAT) for a, b in copies.items()
            ]
            session = self._open(nodes + casts, [copies.get(name, name) for name in names])
        options = onnxruntime.RunOptions()
        deadline = threading.Timer(self._seconds, setattr, (options, "terminate", True))
        deadline.start()
        try:
            outputs = session.run(inputs, None, options)
        except Exception as error:  # the runtime's errors have no common base
            if options.terminate:
                message = f"The run outlasted timeout_ms, {self._seconds:g} s; use a smaller input."
                raise DeadlineExceeded(message) from None
            if (cause := known_cause(error)) and cause[0] == "out_of_memory":
                raise MemoryError from None
            return explain_run_failure(error)
        finally:
            deadline.cancel()
        return Outcome(nodes, {name: outputs[copies.get(name, name)] for name in names}, widened)

    def _open(self, nodes: list[onnx.NodeProto], outputs: list[str]) -> Session:
        def source(options: Any) -> bytes:
            options.add_session_config_entry(DATA_FOLDER, str(Path(self._job.path).parent))
            return bytes(self._model.SerializeToString())

        graph = self._model.graph
        del graph.node[:], graph.output[:]
        graph.node.extend(nodes)
        graph.output.extend(self._ports.get(name) or onnx.ValueInfoProto(name=name) for name in outputs)
        return Session(self._job, self._model, 1, source)
