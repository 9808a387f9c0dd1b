"""Batching rules for ops that draw random numbers. They run in a worker.

Merged requests would share their draws, or get other numbers from a seed than they get alone.
"""

from opserve.batching.sizes import Mixing
from opserve.batching.step import MICROSOFT, Step, rule_for
from opserve.batching.values import AbstractValue


def _random(_step: Step) -> list[AbstractValue]:
    raise Mixing("draws random numbers")


def _dropout(step: Step) -> list[AbstractValue]:
    training = step.number(2, False) != 0
    return _random(step) if training else [step.data(0).same_shape()] * 2


RULES = {
    **rule_for(
        "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike", _random
    ),
    **rule_for("Sampling", _random, MICROSOFT),
    **rule_for("Dropout", _dropout),
}
