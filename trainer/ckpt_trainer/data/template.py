"""A chat template, and the spelling of messages that it understands.

Nothing here knows a model family. A template is asked by rendering marks, and seeing where they go.
"""

from __future__ import annotations

import datetime
import functools
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from ckpt import wording
from ckpt_trainer.data.cells import BadSample
from ckpt_trainer.data.messages import END_THINK, IMAGE, THINK, Turn

Message = dict[str, Any]
Tools = list[Any] | None

# Plain letters, which no template trims or escapes.
QUESTION, ANSWER, REASONING, FOLLOWER = (f"Zq{name}qZ" for name in ("Ask", "Say", "Why", "Next"))
_CALL_ID = "call00001"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_SWITCHES = ("enable_thinking", "thinking")


@functools.lru_cache(8)
def dated(source: str, day: datetime.date) -> str:
    """Fix the date that a template prints, so that the same row gives the same tokens tomorrow."""
    return _TODAY.sub(lambda call: json.dumps(day.strftime(call[2])), source)


def shared_length(text: str, other: str) -> int:
    return len(other if text.startswith(other) else os.path.commonprefix([text, other]))  # noqa: RUF071


def asking() -> Turn:
    return Turn("user", QUESTION)


def calling() -> Turn:
    function = {"name": "look_up", "arguments": {"key": ANSWER}}
    return Turn("assistant", "", calls=[{"id": _CALL_ID, "type": "function", "function": function}])


def returning() -> Turn:
    return Turn("tool", FOLLOWER, others={"name": "look_up", "tool_call_id": _CALL_ID})


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, kwargs: dict[str, Any], day: datetime.date, image_token: str = ""
    ) -> None:
        """With an `image_token`, `<image>` in a prompt is an image. Without, it is text."""
        self._tokenizer, self._kwargs, self._day = tokenizer, kwargs, day
        self._image_token, self._image_mark = image_token, re.compile(IMAGE)
        self._has_image_parts = True
        self._has_parts = self._has_text_arguments = False
        self.has_reasoning_field = True
        if QUESTION not in self.probe([asking()]):  # templates for images take only a list
            self._has_parts = True
            self._has_parts = QUESTION in self.probe([asking()])
        if image_token:
            shown = self.probe([Turn("user", IMAGE + QUESTION)])
            self._has_image_parts = image_token in shown
            if f"\n{QUESTION}" in shown:  # LLaVA's data has that line break too
                self._image_mark = re.compile(f"{IMAGE}\n?")
        call = self.probe([asking(), calling()])
        if ANSWER not in call or repr({"key": ANSWER}) in call:
            self._has_text_arguments = True
            self._has_text_arguments = ANSWER in self.probe([asking(), calling()])
        self.has_reasoning_field = self._shows_reasoning()
        # The opening stands between a question and the model's first token.
        before, _, self.opening = self.probe([asking()], prompting=True).partition(QUESTION)
        start = tokenizer.bos_token or ""
        self.start_token: str = start if before.startswith(start) else ""

    @property
    def has_images(self) -> bool:
        return bool(self._image_token)

    @functools.cached_property
    def way_to_reason(self) -> str:
        """Name the setting with which an answer's reasoning would be trained."""
        thinking = [asking(), Turn("assistant", ANSWER, REASONING)]
        for name in _SWITCHES:
            prompt = self.probe([asking()], True, **{name: True})
            is_shown = REASONING in self.probe(thinking, False, **{name: True})
            is_changed = prompt != self.probe([asking()], True)
            if is_changed and (is_shown or prompt.rstrip().endswith(THINK)):
                return f"`chat_template_kwargs: {{{name}: true}}`"
        return "a chat_template that writes it"

    def message(self, turn: Turn) -> Message:
        message, content = {**turn.others, "role": turn.role}, turn.content
        if self.has_reasoning_field and turn.reasoning:
            message["reasoning_content"] = message["thinking"] = turn.reasoning
        elif not self.has_reasoning_field:
            content = inline_thought(turn) + content
        message["content"] = self._content(content, may_have_images=turn.role != "assistant")
        if turn.calls:
            message["tool_calls"] = [self._call(call) for call in turn.calls]
        return message

    def render(
        self, conversations: Sequence[list[Message]], tools: Tools, prompting: bool, **more: Any
    ) -> list[str]:
        """Render each conversation. With `prompting`, as the prompt for the next answer."""
        try:
            texts: list[str] = self._tokenizer.apply_chat_template(
                conversations,
                tools=tools,
                chat_template=dated(self._tokenizer.get_chat_template(None, tools), self._day),
                add_generation_prompt=prompting,
                tokenize=False,
                **{**self._kwargs, **more},
            )
        except Exception as error:  # a template can raise whatever it likes
            raise BadSample(
                f"the chat template rejects it ({error})",
                "Correct or remove that row, or set a chat_template that takes it.",
            ) from error
        return texts

    def check_images(self, turns: Sequence[Turn], prompt: str) -> None:
        """Refuse a prompt that has not one token for each image in these turns."""
        if not self._image_token:
            return
        given = sum(turn.content.count(IMAGE) for turn in turns if turn.role != "assistant")
        if (written := prompt.count(self._image_token)) != given:
            raise BadSample(
                f"its prompt has {self._image_token} {wording.count(written, 'time')} for "
                f"{wording.count(given, 'image')}",
                f"Put the images into the user's turns, and write each as {IMAGE}.",
            )

    def text(self, turns: Sequence[Turn], tools: Tools, prompting: bool = False) -> str:
        return self.render([list(map(self.message, turns))], tools, prompting)[0]

    def probe(self, turns: Sequence[Turn], prompting: bool = False, **more: Any) -> str:
        """Render made-up turns. A refusal is an answer too: it shows none of their marks."""
        try:
            return self.render([list(map(self.message, turns))], None, prompting, **more)[0]
        except BadSample:
            return ""

    def _content(self, text: str, may_have_images: bool) -> str | list[dict[str, str]]:
        if may_have_images and self._image_token and IMAGE in text:
            if self._has_image_parts:
                parts = []
                for number, between in enumerate(self._image_mark.split(text)):
                    if number:
                        parts.append({"type": "image"})
                    if between:
                        parts.append({"type": "text", "text": between})
                return parts
            text = text.replace(IMAGE, self._image_token)
        return [{"type": "text", "text": text}] if self._has_parts else text

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if not self._has_text_arguments or isinstance(arguments, str):
            return call
        text = json.dumps(arguments, ensure_ascii=False, default=str)
        return {**call, "function": {**call["function"], "arguments": text}}

    def _shows_reasoning(self) -> bool:
        """Whether it ever does: some templates only with a switch on, or before a tool call."""
        turns = (Turn("assistant", ANSWER), calling())
        for turn in turns:
            turn.reasoning = REASONING
        return any(
            REASONING in self.probe([asking(), turn], False, **switch)
            for turn in turns
            for switch in ({}, dict.fromkeys(_SWITCHES, True))
        )


def inline_thought(turn: Turn) -> str:
    """Write a turn's reasoning as it stands before the answer, in tags."""
    return turn.thought or (turn.reasoning and f"{THINK}\n{turn.reasoning}\n{END_THINK}\n\n")
