"""Quantises as many of a model's layers as the tolerance allows, in a worker."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from opserve.graph.conversion import converted
from opserve.optimize import standard_products
from opserve.optimize.editor import Editor
from opserve.optimize.int8_convolutions import Convolutions
from opserve.optimize.int8_products import Products
from opserve.worker.optimizing.candidates import Candidate
from opserve.worker.optimizing.steps import Steps
from opserve.worker.probes.solos import Solo

_FIRST_OPSET_WITH_CHANNEL_SCALES = 13
_FIRST_OPSET_WITH_STANDARD_PRODUCTS = 11
_MOST_GROUPS = 48  # of layers, each of which costs a load of the model
_RANKING_ROWS = 16

Kind = Products | Convolutions


class Tolerance(NamedTuple):
    max_error: float
    min_agreement: float

    def with_margin(self, least_error: float = 0) -> "Tolerance":
        """Layers that were chosen to just pass on some examples would often fail on others."""
        return Tolerance(0.9 * self.max_error + 0.1 * least_error, (1 + self.min_agreement) / 2)

    def fault(self, outputs: Sequence[dict[str, Any]]) -> str | None:
        for output in outputs:
            name, error, agreement = output["name"], output["mean_error"], output["agreement"]
            if error is not None and error > self.max_error:
                return f"output {name!r} has a mean error of {error:.3g}, above {self.max_error:.3g}"
            if agreement is not None and agreement < self.min_agreement:
                return f"output {name!r} keeps {agreement:.1%} of its labels, below {self.min_agreement:.1%}"
        return None


class Quantized(NamedTuple):
    layers: list[str]
    left: list[str]  # in FP32, the most sensitive first
    outputs: list[dict[str, Any]]  # with every layer quantised, on the examples that chose


def quantize(steps: Steps, tolerance: Tolerance) -> Quantized:
    return _Quantizing(steps, tolerance).run()


class _Quantizing:
    def __init__(self, steps: Steps, tolerance: Tolerance) -> None:
        self._steps, self._tolerance = steps, tolerance
        self._base = steps.best
        self._kinds: list[Kind] = []

    def run(self) -> Quantized:
        """Speed is settled first, with every layer in 8 bits, since few models then need a search."""
        steps = self._steps
        self._try_kind("INT8 matrix products", Products)
        self._try_kind("INT8 convolutions", Convolutions)
        layers = [
            node.name
            for node in self._base.model.graph.node
            if any(node.name in k.layers for k in self._kinds)
        ]
        if not layers:
            return Quantized([], [], [])
        steps.workspace.begin("Comparing the answers")
        outputs, left = self._compare(steps.best, steps.examples.choosing), []
        if self._tolerance.with_margin().fault(outputs):
            left = self._leave_sensitive(layers, outputs)
        if len(left) < len(layers) and steps.editor().opset >= _FIRST_OPSET_WITH_STANDARD_PRODUCTS:
            steps.try_rewrite("INT8 products from standard ops", standard_products.rewrite, is_exact=False)
        return Quantized([layer for layer in layers if layer not in left], left, outputs)

    def _try_kind(self, name: str, make: type[Kind]) -> None:
        steps = self._steps
        with steps.step(name) as step:
            if not (kind := make(steps.editor(self._base))).layers:
                return
            candidate = self._build(
                [*self._kinds, kind], {layer for k in (*self._kinds, kind) for layer in k.layers}
            )
            if make is Products and steps.measures.speedup(steps.best, candidate).mean < 1:
                # The op has no vector code for this processor, but the runtime's own kernel may have.
                standard = steps.rewritten(standard_products.rewrite, candidate)
                if standard and steps.measures.speedup(candidate, standard).mean > 1:
                    candidate = standard
            steps.weigh(step, candidate, is_exact=False)
            self._kinds += [kind] * step.kept

    def _build(self, kinds: Sequence[Kind], layers: Collection[str]) -> Candidate:
        def rewrite(editor: Editor) -> bool:
            for kind in kinds:
                if isinstance(kind, Convolutions) and editor.opset < _FIRST_OPSET_WITH_CHANNEL_SCALES:
                    editor.adopt(converted(editor.model, _FIRST_OPSET_WITH_CHANNEL_SCALES, "The model"))
                kind.rewrite(editor, layers)
                editor.finish()
            return True

        candidate = self._steps.rewritten(rewrite, self._base)
        assert candidate
        return candidate

    def _compare(self, candidate: Candidate, solos: Sequence[Solo]) -> list[dict[str, Any]]:
        measures = self._steps.measures
        return measures.agreement(solos, measures.answers(candidate, solos))

    def _rank(self, layers: list[str]) -> list[list[str]]:
        """In groups, by the harm that each does alone, the greatest first."""
        size = math.ceil(len(layers) / _MOST_GROUPS)
        groups = [layers[first : first + size] for first in range(0, len(layers), size)]
        reference = self._steps.measures.answers(self._base, self._steps.examples.choosing[:_RANKING_ROWS])
        self._base.close()
        return sorted(groups, key=partial(self._harm, reference, layers), reverse=True)

    def _leave_sensitive(self, layers: list[str], outputs: list[dict[str, Any]]) -> list[str]:
        """`outputs` are those with every layer quantised, which will do if no choice has a margin."""
        # An original that was quantised is some way from its own weights in FP32.
        floor = self._compare(self._base, self._steps.examples.choosing)
        tolerance = self._tolerance.with_margin(max((each["mean_error"] or 0 for each in floor), default=0))
        is_hopeful = tolerance.fault(outputs) and not tolerance.fault(floor)
        left = self._search(layers, tolerance) if is_hopeful else layers
        return [] if len(left) == len(layers) and not self._tolerance.fault(outputs) else left

    def _search(self, layers: list[str], tolerance: Tolerance) -> list[str]:
        """Finds how many of the most harmful must stay in FP32. That is usually few, so the count doubles."""
        steps, ranked = self._steps, self._rank(layers)
        too_few, enough = 0, len(ranked)
        while enough - too_few > 1:
            count = min(max(1, 2 * too_few), (too_few + enough) // 2)
            steps.workspace.begin(
                f"Trying with {sum(map(len, ranked[:count]))} of {len(layers)} layers in FP32"
            )
            candidate = self._build(self._kinds, {layer for group in ranked[count:] for layer in group})
            if tolerance.fault(self._compare(candidate, steps.examples.choosing)):
                candidate.discard()
                too_few = count
            else:
                steps.move_to(candidate)
                enough = count
        return [layer for group in ranked[:enough] for layer in group]

    def _harm(self, reference: Sequence[Solo], layers: list[str], group: list[str]) -> tuple[float, float]:
        self._steps.workspace.begin(f"Ranking layer {layers.index(group[0]) + 1} of {len(layers)}")
        candidate = self._build(self._kinds, group)
        outputs = self._compare(candidate, reference)
        candidate.discard()
        errors = [output["mean_error"] for output in outputs if output["mean_error"] is not None]
        agreements = [output["agreement"] for output in outputs if output["agreement"] is not None]
        return max(errors, default=0), -min(agreements, default=1)
