"""The turns of a conversation, from the spellings of OpenAI, ShareGPT and ms-swift to one."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

from ckpt_trainer.data.cells import BadSample, as_json, as_list, as_text, as_weight
from ckpt_trainer.data.concerns import Concern, Notice

THINK, END_THINK = "<think>", "</think>"
IMAGE = "<image>"  # where a prompt has one
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_CALL = "tool_call"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", _CALL)},
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model"), "assistant"),
    "function_call": _CALL,
    **dict.fromkeys(("observation", "tool_response", "function", "ipython"), "tool"),
}
_WEIGHTS = ("weight", "loss", "loss_scale", "train", "training")
# Without its opening tag, it is what a model writes whose prompt has opened the reasoning.
_THOUGHT = re.compile(rf"\s*{THINK}(.*?){END_THINK}\s*|((?:(?!{THINK}).)*?){END_THINK}\n\s*", re.S)


@dataclass(slots=True)
class Turn:
    role: str
    content: str
    reasoning: str = ""
    thought: str = ""  # the reasoning with its tags, where the row wrote it into the content
    calls: list[dict[str, Any]] = field(default_factory=list)
    is_trained: bool = True
    others: dict[str, Any] = field(default_factory=dict)  # for the template, such as a name

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning or self.calls)


def answer(text: str) -> Turn:
    """Make an assistant's turn, with any reasoning in tags set apart."""
    found = _THOUGHT.match(text) if END_THINK in text else None
    if not found:
        return Turn("assistant", text)
    reasoning = (found[1] or found[2] or "").strip()
    return Turn("assistant", text[found.end() :], reasoning, found[0])


def role_of(message: Any) -> str | None:
    fields = _fields(message)
    return _ROLES.get(str(fields.get("role") or fields.get("from")).strip().lower())


def is_answer(message: dict[Any, Any]) -> bool:
    return role_of(message) in ("assistant", _CALL)


def content_key(message: Any) -> Any:
    """Find the key under which a message has its content. None if it is no message."""
    keys = [k for k in message if message[k] is not None] if isinstance(message, dict) else []
    return next((k for name in ("content", "value") for k in keys if str(k).lower() == name), None)


def _fields(message: Any) -> dict[str, Any]:
    pairs = message.items() if isinstance(message, dict) else ()
    return {str(key).lower(): value for key, value in pairs if value is not None}


def read(value: Any, column: str, notice: Notice) -> list[Turn]:
    turns: list[Turn] = []
    unanswered: list[str] = []  # in formats where only the order ties a result to its call
    for number, given in enumerate(as_list(value, column), 1):
        fields, role = _fields(given), role_of(given)
        speaker = fields.pop("role", None) or fields.pop("from", None)
        if role is None:
            raise BadSample(
                f"message {number} has the role {speaker!r}, not system, user, assistant or tool"
            )
        turn = _turn(role, fields, number, notice)
        if role == "tool" and unanswered:
            turn.others.setdefault("name", unanswered.pop(0))
        if role == _CALL:
            unanswered += (call["function"]["name"] for call in turn.calls)
        if role == _CALL and turns and _goes_on(turns[-1], turn):
            turns[-1].calls += turn.calls
        else:
            turns.append(turn)
    return turns


def tools(value: Any) -> list[Any] | None:
    """Read tool schemas. ShareGPT leaves out the wrapper that templates expect."""
    schemas = [as_json(each) for each in as_list(value, "tools")] if value else []
    return [
        {"type": "function", "function": each}
        if isinstance(each, dict) and "name" in each and "type" not in each
        else each
        for each in schemas
    ] or None


def _goes_on(earlier: Turn, call: Turn) -> bool:
    """Whether the model writes this call in one go with the turn before it."""
    is_only_calls = call.calls and not call.reasoning
    return bool(
        earlier.role == "assistant" and is_only_calls and earlier.is_trained == call.is_trained
    )


def _turn(role: str, fields: dict[str, Any], number: int, notice: Notice) -> Turn:
    content = fields.pop("content" if "content" in fields else "value", None)
    if role in (_CALL, "tool") and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if content is None and fields.keys() & {"tool_calls", "function_call", *REASONING_FIELDS}:
        content = ""
    text = as_text(content, f"the content of message {number}")
    turn = answer(text) if role in ("assistant", _CALL) else Turn(role, text)
    if role == _CALL:
        _read_content_as_calls(turn, number, notice)
    if not fields:
        return turn
    for key in _WEIGHTS:
        if key in fields:
            weight = as_weight(fields.pop(key), f"the {key} of message {number}")
            turn.is_trained &= weight != 0
            if weight not in ((0, 1) if turn.role == "assistant" else (0,)):
                notice(Concern.WEIGHT_IGNORED, key)
    calls = as_list(fields.pop("tool_calls", None) or [], f"tool_calls of message {number}")
    if older := fields.pop("function_call", None):
        calls = [*calls, older]
    turn.calls += [_call(each, number, notice) for each in calls]
    given = [as_text(fields.pop(key), key).strip() for key in REASONING_FIELDS if key in fields]
    if (reasoning := next(filter(None, given), "")) and reasoning != turn.reasoning:
        turn.reasoning, turn.thought = "\n\n".join(filter(None, [reasoning, turn.reasoning])), ""
    turn.others = fields
    return turn


def _is_data(content: Any) -> bool:
    """Whether this is an object or a list, and not text in parts."""
    if isinstance(content, list):
        return not all(isinstance(p, dict) and p.get("type") == "text" for p in content)
    return isinstance(content, dict | bool)


def _read_content_as_calls(turn: Turn, number: int, notice: Notice) -> None:
    parsed = as_json(turn.content)
    listed = parsed if isinstance(parsed, list) else [parsed]
    if listed and all(isinstance(c, dict) and c.keys() & {"name", "function"} for c in listed):
        turn.content, turn.calls = "", [_call(each, number, notice) for each in listed]
    else:
        notice(Concern.CALL_UNREADABLE, "A tool call is")


def _call(given: Any, number: int, notice: Notice) -> dict[str, Any]:
    given = as_json(given)
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not (
        isinstance(name := function.get("name"), str) and name
    ):
        raise BadSample(f"a tool call of message {number} has no name")
    arguments = as_json(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        notice(Concern.CALL_UNREADABLE, "The `arguments` of a tool call are")
    own = ("type", "function", "name", "arguments", "parameters")
    beside = {key: value for key, value in given.items() if key not in own}
    return {**beside, "type": "function", "function": {"name": name, "arguments": arguments}}
