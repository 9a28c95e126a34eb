"""What a row says: a conversation, or plain text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpt_trainer.data import messages
from ckpt_trainer.data.cells import BadSample, Row, as_json, as_list, as_text
from ckpt_trainer.data.concerns import Concern, Notice
from ckpt_trainer.data.messages import Turn

# Unlike an id or a source, these would change what is trained.
_TELLING = {
    *"image images video videos audio audios weight loss rejected_response".split(),
    *messages.REASONING_FIELDS,
}


@dataclass(slots=True)
class Conversation:
    turns: list[Turn]
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)


def interpret(row: Row, parts: Mapping[str, str], notice: Notice) -> Conversation | str | None:
    """Read a row by its recognised columns. A row that is not to be trained gives None."""
    cells = {part: row.get(column) for part, column in parts.items()}
    for column in sorted(_TELLING.intersection(row).difference(parts.values())):
        if row[column] not in (None, "", []):
            notice(Concern.COLUMN_IGNORED, column)
    if "text" in parts:
        return as_text(cells["text"], parts["text"])
    if _is_rejected(cells, notice):
        return None
    if "messages" in parts:
        turns = messages.read(cells["messages"], parts["messages"], notice)
    else:
        turns = _from_columns(cells, parts, notice)
    if cells.get("system") and not (turns and turns[0].role == "system"):
        turns.insert(0, Turn("system", as_text(cells["system"], "system")))
    if any(turn.role == "user" and not turn.content.strip() for turn in turns):
        notice(Concern.PROMPT_EMPTY)
    kwargs = as_json(cells.get("chat_template_kwargs") or {})
    if not isinstance(kwargs, dict):
        raise BadSample("chat_template_kwargs is not an object")
    tools = cells.get("tools")
    if tools and "messages" not in parts and not isinstance(as_json(tools), list):
        notice(Concern.COLUMN_IGNORED, "tools")  # beside a prompt, it may mean anything
        tools = None
    return Conversation(turns, messages.tools(tools), kwargs)


def _is_rejected(cells: Row, notice: Notice) -> bool:
    """Whether this is a bad example for KTO. A number may as well be a class."""
    for column in ("label", "kto_tag"):
        label = str(cells.get(column)).strip().lower()
        if label == "false" or (label, column) == ("0", "kto_tag"):
            notice(Concern.REJECTED, column)
            return True
        if label in ("0", "0.0"):
            notice(Concern.LABEL_ZERO, column)
    return False


def _from_columns(cells: Row, parts: Mapping[str, str], notice: Notice) -> list[Turn]:
    turns = []
    for pair in as_list(cells.get("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadSample("history is not a list of [question, answer] pairs")
        turns.append(Turn("user", as_text(pair[0], "history")))
        turns.append(messages.answer(as_text(pair[1], "history")))
    if isinstance(prompt := cells["prompt"], list):
        for turn in messages.read(prompt, parts["prompt"], notice):
            turn.is_trained = False
            turns.append(turn)
    else:
        text = as_text(prompt, parts["prompt"])
        if cells.get("input") not in (None, ""):
            text = "\n".join(filter(None, [text, as_text(cells["input"], "input")]))
        turns.append(Turn("user", text))
    if isinstance(response := cells["response"], list):
        return turns + messages.read(response, parts["response"], notice)
    return [*turns, messages.answer(as_text(response, parts["response"]))]
