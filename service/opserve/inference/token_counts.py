"""Asks a worker how many tokens a request's texts have. The server itself runs no user's tokenizer."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from opserve.codecs.values import Values
from opserve.errors import BadRequest
from opserve.ipc.messages import CountTokens, TokenCounts, Tokens
from opserve.supervisor.handle import Worker


@dataclass
class _Question:
    message: CountTokens
    answer: asyncio.Future[Tokens | None]
    is_repeated: bool = False


class TokenCounter:
    """Like the scheduler, it outlives a worker."""

    def __init__(self, inputs: Sequence[str], worker: Worker) -> None:
        self._inputs, self._worker = inputs, worker
        self._open: dict[int, _Question] = {}
        self._numbers = itertools.count()

    async def count(self, inputs: Values) -> Tokens | None:
        """None if they could not be counted. The request then runs like one without text."""
        message = CountTokens(
            next(self._numbers), {name: inputs[name] for name in self._inputs if name in inputs}
        )
        question = self._open[message.number] = _Question(message, asyncio.get_running_loop().create_future())
        self._worker.send(message)
        try:
            return await question.answer
        finally:
            del self._open[message.number]

    def hear(self, counts: TokenCounts) -> None:
        if (question := self._open.get(counts.number)) and not question.answer.done():
            question.answer.set_result(counts.tokens)

    def attach(self, worker: Worker) -> None:
        """A question that has seen two workers end may be the cause, which is for the scheduler to find."""
        self._worker = worker
        for number, question in self._open.items():
            if question.is_repeated:
                self.hear(TokenCounts(number, None))
            else:
                question.is_repeated = True
                worker.send(question.message)

    def close(self) -> None:
        for number in self._open:
            self.hear(TokenCounts(number, None))


def check_uncut(tokens: Tokens | None) -> None:
    if tokens is None:
        raise BadRequest(
            "It cannot be told whether this model would cut a text, since it does not use one Tokenize op; "
            "leave truncate out."
        )
    if tokens.cut:
        others = f", as do {len(tokens.cut) - 1:,} more" if tokens.cut[1:] else ""
        raise BadRequest(
            f"Text {tokens.cut[0]} has more than the {tokens.limit:,} tokens that the model takes{others}; "
            "shorten it, or leave truncate out to have it cut.",
            code="text_too_long",
        )
