"""From a row to tokens. A target is what the model must generate at inference, and nothing else."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data import endings, samples
from ckpt_trainer.data.cells import BadSample, Row
from ckpt_trainer.data.chats import ChatRenderer
from ckpt_trainer.data.concerns import Concern, Notice
from ckpt_trainer.data.messages import IMAGE
from ckpt_trainer.data.pieces import Piece, PieceTokenizer, Sample, Tokens
from ckpt_trainer.data.samples import Conversation
from ckpt_trainer.data.template import ChatTemplate, inline_thought

VERSION = 2


@dataclass(frozen=True)
class Encoding:
    """The rule by which a run's rows become tokens. A run keeps the one that it started with."""

    version: int
    day: datetime.date  # for templates that print the date

    @classmethod
    def newest(cls) -> Encoding:
        return cls(VERSION, datetime.date.today())

    @classmethod
    def of(cls, identity: str) -> Encoding:
        """Read it from the identity of a run's samples. Version 1 wrote only their hash."""
        if ":" not in identity:
            return cls(1, datetime.date.today())
        version, day, _ = identity.split(":")
        return cls(int(version), datetime.date.fromisoformat(day))

    def identity(self, digest: str) -> str:
        return digest if self.version == 1 else f"{self.version}:{self.day}:{digest}"


class Encoder:
    def __init__(
        self, tokenizer: Any, config: TrainConfig, stops: Collection[str], day: datetime.date
    ) -> None:
        """`stops` are the tokens at which the model's generation ends."""
        self._tokenizer, self._config, self._stops, self._day = tokenizer, config, stops, day
        self._end: str = tokenizer.eos_token or ""
        self._pieces, self._specials = PieceTokenizer(tokenizer), endings.special_tokens(tokenizer)
        self._renderer = functools.lru_cache(64)(self._new_renderer)
        self.stop_tokens: set[str] = set()  # those with which the samples so far end

    def render(
        self, row: Row, parts: Mapping[str, str], notice: Notice, image_token: str = ""
    ) -> list[Sample]:
        """With an `image_token`, that is written for each `<image>` in a prompt."""
        said = samples.interpret(row, parts, notice)
        if said is None:
            return []
        if isinstance(said, str):
            return self._plain_text(said.replace(IMAGE, image_token or IMAGE), notice)
        if not self._tokenizer.chat_template:
            return self._without_template(said, notice, image_token or IMAGE)
        own = json.dumps(said.template_kwargs, default=str) if said.template_kwargs else "{}"
        renderer = self._renderer(own, image_token)
        try:
            rendered = renderer.render(said, notice)
        except BadSample as error:
            # A model without tools is no fault of the row, and a mixed dataset has many such rows.
            if not any(turn.calls or turn.role == "tool" for turn in said.turns):
                raise
            notice(Concern.TOOLS_REJECTED, error.args[0].replace(" it ", " them ", 1)[:200])
            return []
        self.stop_tokens |= renderer.used_stops
        return rendered

    def encode(self, batch: Sequence[Sample]) -> list[Tokens]:
        return self._pieces.encode(batch)

    def _new_renderer(self, own_kwargs: str, image_token: str) -> ChatRenderer:
        kwargs = self._config.chat_template_kwargs | json.loads(own_kwargs)
        template = ChatTemplate(self._tokenizer, kwargs, self._day, image_token)
        return ChatRenderer(template, self._specials, self._stops, self._end, self._config.train_on)

    def _plain_text(self, text: str, notice: Notice) -> list[Sample]:
        if not text.strip():
            notice(Concern.ANSWER_EMPTY, "The text")
            return []
        if (
            self._tokenizer.chat_template
            and self._config.train_on != "all"
            and self._renderer("{}", "").is_formatted(text)
        ):
            notice(Concern.TEXT_FORMATTED)
        return [Sample([Piece(self._ended(text), True)], False)]

    def _without_template(
        self, conversation: Conversation, notice: Notice, image: str
    ) -> list[Sample]:
        turns = conversation.turns
        roles = [turn.role for turn in turns]
        if roles not in (["user", "assistant"], ["system", "user", "assistant"]) or turns[-1].calls:
            raise BadSample(
                "it is a conversation, and the model has no chat template",
                "Set chat_template in the config.",
            )
        *earlier, answer = turns
        if conversation.tools:
            notice(Concern.CONTEXT_DROPPED, "the list of tools")
        if answer.is_empty:
            notice(Concern.ANSWER_EMPTY, "An answer")
            return []
        if answer.reasoning and not answer.thought:
            notice(Concern.REASONING_INLINED)
        prompt = "".join(f"{turn.content}\n" for turn in earlier).replace(IMAGE, image)
        text = self._ended(inline_thought(answer) + answer.content)
        pieces = [Piece(prompt, self._config.train_on == "all")]
        return [Sample([*pieces, Piece(text, answer.is_trained, prompt[-8:])], False)]

    def _ended(self, text: str) -> str:
        self.stop_tokens.add(self._end)
        return text if text.rstrip().endswith(self._end) else text + self._end
