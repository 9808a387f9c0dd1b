"""Saves and opens the models that an optimisation tries, in its worker's scratch folder.

Large weights are written once, to files that all candidates share, so a candidate is cheap to copy.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import TypeVar

import onnx
import onnxruntime
from onnx import external_data_helper, helper

from opserve.codecs.signature import Signature
from opserve.codecs.values import Values
from opserve.graph.model_files import MODEL_FILE, load_whole
from opserve.graph.names import name_nodes
from opserve.ipc.merging import Verdict
from opserve.ipc.messages import LoadModel
from opserve.optimize.editor import Editor
from opserve.worker.session import Session
from opserve.worker.validation.checks import check_model, explain_refusal
from opserve.worker.validation.ports import complete_signature
from opserve.worker.validation.trial import read_graph

_LARGEST_INSIDE = 1 << 30  # bytes of a result that is one file
_SMALLEST_OUTSIDE = 1024
_ANY_SIZE = 1 << 62
_FIRST_IR_WITH_PLAIN_WEIGHTS = 4
_SIGN_OF_LIFE_SECONDS = 1

T = TypeVar("T")
R = TypeVar("R")


class Workspace:
    """`report` tells the server what is going on, and that the worker has not hung."""

    def __init__(self, job: LoadModel, folder: Path, report: Callable[[str], None]) -> None:
        self.may_batch = job.batching != "off"
        # The graph alone says whether examples can be cut into rows, and a setting of "on" proves nothing.
        self.job = replace(job, batching="auto", sample_timings=False)
        self.folder = folder
        self._report, self._doing, self._reported_at = report, "", 0.0
        self._numbers = itertools.count()

    def begin(self, doing: str) -> None:
        self._doing, self._reported_at = doing, monotonic()
        self._report(doing)

    def keep_alive(self) -> None:
        if monotonic() > self._reported_at + _SIGN_OF_LIFE_SECONDS:
            self.begin(self._doing)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """On all cores. A session has one thread, so that its timings say what a run costs."""
        results = []
        with ThreadPoolExecutor(self.job.cores) as pool:
            for result in pool.map(function, items):
                results.append(result)
                self.keep_alive()
        return results

    def new_path(self, suffix: str = ".onnx") -> Path:
        return self.folder / f"{next(self._numbers)}{suffix}"

    def save(self, model: onnx.ModelProto) -> "Candidate":
        """Takes the weights out of `model`."""
        name_nodes(model)
        path, data = self.new_path(), self.new_path(".data")
        with data.open("wb") as file:
            for tensor in model.graph.initializer:
                if tensor.HasField("raw_data") and len(raw := tensor.raw_data) >= _SMALLEST_OUTSIDE:
                    external_data_helper.set_external_data(tensor, data.name, file.tell(), len(raw))
                    tensor.ClearField("raw_data")
                    file.write(raw + bytes(-len(raw) % _SMALLEST_OUTSIDE))  # the runtime maps them in place
        path.write_bytes(model.SerializeToString())
        return Candidate(self, path, (path, data))

    def folded(self, source: "Candidate") -> "Candidate":
        """With its constants folded and its functions inlined, as the runtime does whenever it loads a model.

        That gains nothing by itself, but leaves the rewrites far fewer forms to know.
        """
        path, data = self.new_path(), self.new_path(".data")

        def saving(options: onnxruntime.SessionOptions) -> str:
            options.optimized_model_filepath = str(path)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", data.name
            )
            options.add_session_config_entry("session.disable_prepacking", "1")
            return source.source(options)

        Session(replace(self.job, session_options={"graph_level": "basic"}), source.model, 1, saving)
        editor, model = source.editor([]), load_whole(path, _ANY_SIZE)
        if model.ir_version < _FIRST_IR_WITH_PLAIN_WEIGHTS:  # its weights are listed as inputs, and are none
            needed = {port.name for port in source.signature.inputs}
            for index in reversed(range(len(model.graph.input))):
                if model.graph.input[index].name not in needed:
                    del model.graph.input[index]
            model.ir_version = _FIRST_IR_WITH_PLAIN_WEIGHTS
        editor.adopt(model)
        path.unlink()
        data.unlink(missing_ok=True)
        return self.save(editor.model)


class Candidate:
    """A saved model. `own_files` are needed by no other candidate, unless that was made from this one."""

    def __init__(self, workspace: Workspace, path: Path, own_files: Sequence[Path] = ()) -> None:
        self.workspace, self.path, self._own_files = workspace, path, own_files
        self._checked = check_model(path, allow_kernels=workspace.job.allow_kernels)
        self.model = self._checked.model
        self.size_bytes = self._checked.size_bytes

    @cached_property
    def session(self) -> Session:
        try:
            return Session(self.workspace.job, self.model, 1, self.source)
        except Exception as error:  # the runtime's errors have no common base
            raise explain_refusal(self._checked, error) from None

    @cached_property
    def signature(self) -> Signature:
        return complete_signature(self._checked.signature, self.session.runtime)

    @cached_property
    def graph_verdict(self) -> Verdict:
        """Before any probe."""
        return read_graph(self.workspace.job, self.model, self.signature)

    def source(self, _: onnxruntime.SessionOptions) -> str:
        return str(self.path)

    def editor(self, rows: Sequence[Values]) -> Editor:
        """It sees the model's tensors on these rows."""

        def observe(names: Collection[str]) -> Iterator[Values]:
            shown = self.editor([]).model
            asked = set(names) - {port.name for port in shown.graph.output}
            shown.graph.output.extend(map(helper.make_empty_tensor_value_info, sorted(asked)))
            (path := self.workspace.new_path()).write_bytes(shown.SerializeToString())
            session = Session(self.workspace.job, shown, 1, lambda _: str(path))
            for row in rows:
                self.workspace.keep_alive()
                yield session.run(row, list(dict.fromkeys(names)))

        return Editor(self.model, self.path.parent, observe)

    def close(self) -> None:
        self.__dict__.pop("session", None)

    def discard(self) -> None:
        self.close()
        for file in self._own_files:
            file.unlink()

    def write(self, folder: Path) -> int:
        """As an ordinary model with files of its own. Gives their size."""
        model = load_whole(self.path, _ANY_SIZE)
        is_large = sum(tensor.ByteSize() for tensor in model.graph.initializer) > _LARGEST_INSIDE
        onnx.save_model(
            model, folder / MODEL_FILE, save_as_external_data=is_large, location=f"{MODEL_FILE}.data"
        )
        return sum(file.stat().st_size for file in folder.iterdir())
