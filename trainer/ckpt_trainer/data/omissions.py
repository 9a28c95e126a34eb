"""What a chat template leaves out of a conversation, whatever its words are."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ckpt_trainer.data.messages import Turn
from ckpt_trainer.data.samples import Conversation
from ckpt_trainer.data.template import ChatTemplate

_REMEMBERED = 4096
_NAMES = {"tool": "a tool's result", "assistant": "an earlier answer"}


@dataclass(frozen=True)
class Omitted:
    context: tuple[str, ...]  # such as "a system message"
    calls: dict[int, str]  # by the number of the turn


class Omissions:
    """Renders each shape of conversation once, with a mark in the place of every text."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._known: dict[object, Omitted] = {}

    def of(self, conversation: Conversation, last: int) -> Omitted:
        """Find what is missing up to the answer with the number `last`."""
        turns = conversation.turns[: last + 1]
        shape = (bool(conversation.tools), *((t.role, len(t.calls), not t.content) for t in turns))
        if shape not in self._known:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[shape] = self._find(turns, conversation.tools)
        return self._known[shape]

    def _find(self, turns: list[Turn], tools: list[Any] | None) -> Omitted:
        template, marked = self._template, [_marked(n, turn) for n, turn in enumerate(turns)]
        prompt = template.text(marked[:-1], tools, prompting=True)
        context = [
            _NAMES.get(turn.role, f"a {turn.role} message")
            for turn in marked[:-1]
            if turn.content not in prompt and not turn.calls
        ]
        if tools and prompt == template.text(marked[:-1], None, prompting=True):
            context.append("the list of tools")
        calls = {}
        for number, turn in enumerate(marked):
            text = template.text(marked[: number + 1], tools) if turn.calls else ""
            shown = [call["function"]["name"] in text for call in turn.calls]
            if not all(shown):
                calls[number] = "some of a turn's tool calls" if any(shown) else "tool calls"
        return Omitted(tuple(dict.fromkeys(context)), calls)


def _marked(number: int, turn: Turn) -> Turn:
    calls = [
        {**call, "function": {**call["function"], "name": f"Zq{number}call{n}qZ"}}
        for n, call in enumerate(turn.calls)
    ]
    return replace(
        turn, content=turn.content and f"Zq{number}qZ", reasoning="", thought="", calls=calls
    )
