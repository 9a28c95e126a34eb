"""Version 1 of the encoding, for the runs that started with it.

This is a stored format: such a run resumes only if its tokens come out the same, faults included.
"""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt_trainer.data.cells import BadSample, Row, as_list, as_text
from ckpt_trainer.data.pieces import TARGET, Tokens
from ckpt_trainer.data.template import dated, shared_length

Message = dict[str, Any]

_STAND_IN = "\ue000answer\ue001"  # private-use characters, which no answer starts or ends with
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Rendered:
    text: str
    targets: list[tuple[int, int]]  # spans of characters
    is_templated: bool  # so that it holds its special tokens already


class FirstEncoder:
    def __init__(self, tokenizer: Any, day: datetime.date) -> None:
        self._tokenizer, self._day = tokenizer, day
        self.stop_tokens: set[str] = set()  # such a run leaves the model's own as they are
        self._end = tokenizer.eos_token or ""
        specials = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        self._specials = sorted(filter(str.strip, specials), key=len, reverse=True)
        # The post-processor of a few tokenizers ends every text by itself.
        last = tokenizer("a").input_ids[-1:] if self._end else []
        self._adds_end = last == [tokenizer.eos_token_id]

    def render(self, row: Row, parts: Mapping[str, str], *_later: object) -> list[Rendered]:
        return [self._render(_interpret(row, parts))]

    def _render(self, sample: Conversation | str) -> Rendered:
        if isinstance(sample, str):
            text = sample if sample.endswith(self._end) else sample + self._end
            return Rendered(text, [(0, len(text))] if sample.strip() else [], False)
        if not self._tokenizer.chat_template:
            return self._without_template(sample)
        text, spans = self._apply(sample), []
        for index, message in enumerate(sample.messages):
            if message["role"] == "assistant" and (
                message["content"].strip() or "tool_calls" in message
            ):
                start, end = self._span_of(sample, index, text)
                closing = self._closing_length(text[end:])
                if not closing and index == len(sample.messages) - 1:
                    text = text[:end] + self._end  # or it never learns to stop
                    closing = len(self._end)
                spans.append((start, end + closing))
        return Rendered(text, spans, True)

    def encode(self, batch: Sequence[Rendered]) -> list[Tokens]:
        encoded: dict[int, Tokens] = {}
        for is_templated in (True, False):
            group = {n: each for n, each in enumerate(batch) if each.is_templated == is_templated}
            if group:
                tokens = self._encode(list(group.values()), is_templated)
                encoded.update(zip(group, tokens, strict=True))
        return [encoded[index] for index in range(len(batch))]

    def _encode(self, batch: list[Rendered], is_templated: bool) -> list[Tokens]:
        options = {"add_special_tokens": not is_templated, "verbose": False}
        has_offsets = getattr(self._tokenizer, "is_fast", False)
        offsets = {"return_offsets_mapping": True} if has_offsets else {}
        found = self._tokenizer([each.text for each in batch], **options, **offsets)
        doubled_end = self._adds_end and not is_templated
        results = []
        for index, each in enumerate(batch):
            tokens = np.array(found["input_ids"][index], np.uint32)
            spans = np.array(found["offset_mapping"][index]).reshape(-1, 2) if has_offsets else None
            for start, end in each.targets:
                if spans is not None:
                    tokens[(spans[:, 1] > start) & (spans[:, 0] < end)] |= TARGET
                else:
                    first, last = (
                        len(self._tokenizer(each.text[:n], **options).input_ids) - doubled_end
                        for n in (start, end)
                    )
                    tokens[first:last] |= TARGET
            tokens[:1] &= TARGET - 1  # nothing precedes the first token to predict it from
            results.append(tokens[:-1] if doubled_end else tokens)
        return results

    def _span_of(self, sample: Conversation, index: int, text: str) -> tuple[int, int]:
        """Find an answer in the rendered text, as the span that changes when the answer does.

        Rendering a prefix of the conversation would not do: some templates rewrite earlier turns.
        """
        messages = list(sample.messages)
        messages[index] = {"role": "assistant", "content": _STAND_IN}
        changed = self._apply(Conversation(messages, sample.tools))
        before, found, after = changed.partition(_STAND_IN)
        if not found:
            raise BadSample(f"the chat template leaves out message {index + 1}")
        start = shared_length(text, before)
        return start, len(text) - shared_length(text[start:][::-1], after[::-1])

    def _closing_length(self, following: str) -> int:
        """Count the characters up to the end of the special token that closes a turn."""
        stripped = following.lstrip()
        token = next((token for token in self._specials if stripped.startswith(token)), None)
        return len(following) - len(stripped) + len(token) if token else 0

    def _apply(self, sample: Conversation) -> str:
        try:
            source = dated(self._tokenizer.get_chat_template(None, sample.tools), self._day)
            text: str = self._tokenizer.apply_chat_template(
                sample.messages, tools=sample.tools, chat_template=source, tokenize=False
            )
        except Exception as error:  # a template can raise whatever it likes
            raise BadSample(f"the chat template rejects it ({error})") from error
        return text

    def _without_template(self, sample: Conversation) -> Rendered:
        roles = [message["role"] for message in sample.messages]
        if roles not in (["user", "assistant"], ["system", "user", "assistant"]):
            raise BadSample(
                "it is a conversation, and the model has no chat template",
                "Set chat_template in the config.",
            )
        *before, answer = (message["content"] for message in sample.messages)
        prompt = "\n".join(before) + "\n"
        text = prompt + answer + self._end
        return Rendered(text, [(len(prompt), len(text))] if answer.strip() else [], False)


def _interpret(row: Row, parts: Mapping[str, str]) -> Conversation | str:
    def cell(part: str) -> Any:
        return row.get(parts.get(part, ""))

    if "text" in parts:
        return as_text(cell("text"), parts["text"])
    messages = [_message("system", as_text(cell("system"), "system"))] if cell("system") else []
    if "messages" in parts:
        listed = _messages(cell("messages"), parts["messages"])
        has_own_system = bool(listed) and listed[0]["role"] == "system"
        tools = as_list(cell("tools"), "tools") if cell("tools") else None
        return Conversation(listed if has_own_system else messages + listed, tools)
    for turn in as_list(cell("history") or [], "history"):
        if not isinstance(turn, list) or len(turn) != 2:
            raise BadSample("history is not a list of [question, answer] pairs")
        messages.append(_message("user", as_text(turn[0], "history")))
        messages.append(_message("assistant", as_text(turn[1], "history")))
    for part, role in (("prompt", "user"), ("response", "assistant")):
        if isinstance(cell(part), list):
            messages += _messages(cell(part), parts[part])
            continue
        text = as_text(cell(part), parts[part])
        if part == "prompt" and cell("input") not in (None, ""):
            text = "\n".join(filter(None, [text, as_text(cell("input"), "input")]))
        messages.append(_message(role, text))
    return Conversation(messages)


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _messages(value: Any, column: str) -> list[Message]:
    messages = []
    for number, turn in enumerate(as_list(value, column), 1):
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
        text = as_text(content, f"the content of message {number}")
        messages.append({**fields, **_message(role, text)})
    return messages
