"""What a row says: a conversation, or plain text."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt import wording
from ckpt_trainer.data.rows import Row

Message = dict[str, Any]

_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query"),
    "response": ("response", "output", "completion", "answer", "target"),
    "system": ("system", "system_prompt"),
    "text": ("text",),
}
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
}


class BadSample(Exception):
    """A row that cannot be trained on. Its arguments are the problem, and optionally a fix."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None


def recognise(present: Collection[str], given: Mapping[Any, str]) -> dict[str, str]:
    """Map each part of a sample, such as "prompt", to its column. `given` is the user's choice."""
    parts = {str(part): name.strip().lower() for part, name in given.items()}
    listed = f"Its columns are {wording.some(present, 12)}."
    for part, name in parts.items():
        if name not in present and part not in ("input", "system"):
            raise BadSample(
                f"it has no column {name}", f"{listed} Correct `columns` in the config."
            )
    if "text" in parts:
        return {"text": parts["text"]}
    for part in ("system", "messages", "prompt", "response", "text"):
        if part in parts or (part != "system" and "messages" in parts):
            continue
        if part in ("messages", "text") and parts.keys() & {"prompt", "response"}:
            continue
        found = [
            name for name in _USUAL_NAMES[part] if name in present and name not in parts.values()
        ]
        if len(found) > 1:
            raise BadSample(
                f"{' and '.join(found)} could each be the {part}",
                f"Say which: `columns: {{{part}: {found[0]}}}`.",
            )
        if found:
            parts[part] = found[0]
    if "input" in present and "input" not in parts.values() and "response" in parts:
        parts.setdefault("input" if "prompt" in parts else "prompt", "input")
    if not parts.keys() & {"messages", "text"} and not {"prompt", "response"} <= parts.keys():
        example = "`columns: {prompt: NAME, response: NAME}`, or `columns: {text: NAME}`"
        raise BadSample(
            "it has no messages, no prompt with a response, and no text",
            f"{listed} Name them in the config: {example}. A table must start with its header.",
        )
    if "messages" in parts:
        if "tools" in present:
            parts["tools"] = "tools"
    elif "prompt" in parts and "history" in present:
        parts["history"] = "history"
    return parts


def interpret(row: Row, parts: Mapping[str, str]) -> Conversation | str:
    def cell(part: str) -> Any:
        return row.get(parts.get(part, ""))

    if "text" in parts:
        return _text(cell("text"), parts["text"])
    messages = [_message("system", _text(cell("system"), "system"))] if cell("system") else []
    if "messages" in parts:
        listed = _messages(cell("messages"), parts["messages"])
        has_own_system = bool(listed) and listed[0]["role"] == "system"
        tools = _listed(cell("tools"), "tools") if cell("tools") else None
        return Conversation(listed if has_own_system else messages + listed, tools)
    for turn in _listed(cell("history") or [], "history"):
        if not isinstance(turn, list) or len(turn) != 2:
            raise BadSample("history is not a list of [question, answer] pairs")
        messages.append(_message("user", _text(turn[0], "history")))
        messages.append(_message("assistant", _text(turn[1], "history")))
    for part, role in (("prompt", "user"), ("response", "assistant")):
        if isinstance(cell(part), list):
            messages += _messages(cell(part), parts[part])
            continue
        text = _text(cell(part), parts[part])
        if part == "prompt" and cell("input") not in (None, ""):
            text = "\n".join(filter(None, [text, _text(cell("input"), "input")]))
        messages.append(_message(role, text))
    return Conversation(messages)


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _text(value: Any, column: str) -> str:
    if isinstance(value, list) and all(
        isinstance(p, dict) and p.get("type") == "text" for p in value
    ):
        value = "".join(_text(part.get("text"), column) for part in value)
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            problem = f"{column} holds half of a surrogate pair, which is no character"
            raise BadSample(problem) from error
        return value
    if type(value) in (int, float):  # as a CSV file would give it
        return str(value)
    raise BadSample(f"{column} is {'missing' if value is None else 'not text'}")


def _listed(value: Any, column: str) -> list[Any]:
    if isinstance(value, str):  # as a table holds it
        try:
            value = json.loads(value)
        except ValueError as error:
            raise BadSample(f"{column} is text, and not a list written as JSON") from error
    if not isinstance(value, list):
        raise BadSample(f"{column} is not a list")
    return value


def _messages(value: Any, column: str) -> list[Message]:
    messages = []
    for number, turn in enumerate(_listed(value, column), 1):
        fields = {}
        if isinstance(turn, dict):
            fields = {str(k).lower(): v for k, v in turn.items() if v is not None}
        speaker = fields.pop("role", None) or fields.pop("from", None)
        role = _ROLES.get(str(speaker).strip().lower())
        if role is None:
            raise BadSample(
                f"message {number} has the role {speaker!r}, not system, user, assistant or tool"
            )
        key = "content" if "content" in fields else "value"
        content = fields.pop(key, "" if "tool_calls" in fields else None)
        text = _text(content, f"the content of message {number}")
        messages.append({**fields, **_message(role, text)})
    return messages
