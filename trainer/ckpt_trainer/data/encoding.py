"""From a sample to tokens, each marked as a target or not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_trainer.data.samples import BadSample, Conversation

TARGET = 1 << 31  # the bit that marks a token which the loss counts
Tokens = NDArray[np.uint32]

_STAND_IN = "\ue000answer\ue001"  # private-use characters, which no answer starts or ends with


@dataclass(frozen=True)
class Rendered:
    text: str
    targets: list[tuple[int, int]]  # spans of characters
    is_templated: bool  # so that it holds its special tokens already


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._end = tokenizer.eos_token or ""
        specials = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        self._specials = sorted(filter(str.strip, specials), key=len, reverse=True)
        # The post-processor of a few tokenizers ends every text by itself.
        last = tokenizer("a").input_ids[-1:] if self._end else []
        self._adds_end = last == [tokenizer.eos_token_id]

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def render(self, sample: Conversation | str) -> Rendered:
        if isinstance(sample, str):
            text = sample if sample.endswith(self._end) else sample + self._end
            return Rendered(text, [(0, len(text))] if sample.strip() else [], False)
        if not self.has_template:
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
        start = _shared_start(text, before)
        return start, len(text) - _shared_start(text[start:][::-1], after[::-1])

    def _closing_length(self, following: str) -> int:
        """Count the characters up to the end of the special token that closes a turn."""
        stripped = following.lstrip()
        token = next((token for token in self._specials if stripped.startswith(token)), None)
        return len(following) - len(stripped) + len(token) if token else 0

    def _apply(self, sample: Conversation) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                sample.messages, tools=sample.tools, tokenize=False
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


def _shared_start(text: str, other: str) -> int:
    if text.startswith(other):
        return len(other)
    differing = (n for n, pair in enumerate(zip(text, other, strict=False)) if pair[0] != pair[1])
    return next(differing, len(text))
