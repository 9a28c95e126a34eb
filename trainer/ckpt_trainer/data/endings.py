"""Where an answer ends: at the token that stops generation."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ckpt_trainer.data.concerns import Concern, Notice
from ckpt_trainer.data.messages import Turn
from ckpt_trainer.data.template import (
    ANSWER,
    FOLLOWER,
    ChatTemplate,
    asking,
    calling,
    returning,
    shared_length,
)


class Closed(NamedTuple):
    text: str  # with its stop token
    stop: str
    trailer: str = ""  # what the template writes after that


def special_tokens(tokenizer: Any) -> re.Pattern[str]:
    """Match the tokens that were added to the vocabulary as a whole."""
    tokens = filter(str.strip, {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()})
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Endings:
    """Found by comparing what follows the last answer with what follows an earlier one."""

    def __init__(
        self, template: ChatTemplate, specials: re.Pattern[str], stops: Collection[str], end: str
    ) -> None:
        """`stops` end generation already. `end` serves where the template has no such token."""
        self._specials, self._end = specials, end
        self._tail, onward = _after(template, Turn("assistant", ANSWER), Turn("user", FOLLOWER))
        found = list(specials.finditer(self._tail))
        shared = [each for each in found if each.end() <= shared_length(self._tail, onward)]
        if template.probe([asking()]) == template.probe([asking()], prompting=True):
            shared = shared[:1]  # the rest may open the next answer, asked for or not
        # The shared ones close the turn, and the others close the whole conversation.
        closers = shared or found
        stop = next(iter([each for each in closers if each[0] in stops] or closers[-1:]), None)
        self._is_open = stop is None
        self._stop, self._trailer = (stop[0], self._tail[stop.end() :]) if stop else (end, "")
        # Where nothing closes a turn, the model stops by opening the next.
        self._after_answer = "" if self._tail.strip() else self._first_token(onward)
        call_tail, onward = _after(template, calling(), returning())
        self._after_call = self._first_token(onward.removeprefix(call_tail.rstrip()))

    def close(self, text: str, has_calls: bool, notice: Notice) -> Closed:
        """Cut or extend the text of a turn, so that it ends with its stop token."""
        if self._is_open:
            if self._tail.strip():
                notice(Concern.END_IS_TEXT, self._tail.strip()[:60])
            text = text.removesuffix(self._tail)
            opener = self._after_answer and (self._after_call if has_calls else self._after_answer)
            ending = opener or self._end
            closed = text.rstrip() if has_calls else text
            return Closed(closed.removesuffix(ending) + ending, ending.lstrip())
        if text.endswith(self._stop + self._trailer):
            closed = text.removesuffix(self._trailer)
            if closed.endswith(2 * self._stop):  # the row had it already
                closed = closed.removesuffix(self._stop)
            return Closed(closed, self._stop, self._trailer)
        last = [*self._specials.finditer(text)][-1:]
        if last and not (trailer := text[last[0].end() :]).strip():  # a tool call's own
            return Closed(text[: last[0].end()], last[0][0], trailer)
        return Closed(text + self._stop, self._stop)

    def _first_token(self, text: str) -> str:
        found = self._specials.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found else ""


def _after(template: ChatTemplate, turn: Turn, follower: Turn) -> tuple[str, str]:
    """Return what follows the turn's mark when the turn is the last, and when another follows."""
    last = template.probe([asking(), turn]).partition(ANSWER)[2]
    earlier = template.probe([asking(), turn, follower], prompting=True).partition(ANSWER)[2]
    return last, earlier.partition(FOLLOWER)[0]
