"""From a conversation to samples, in which each answer follows the prompt that inference gives it.

Answers share a sample for as long as each prompt starts with all that came before. Where the
template rewrites earlier turns, such as by deleting their reasoning, a new sample starts.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from ckpt_trainer.config.settings import TrainOn
from ckpt_trainer.data.completions import Completions
from ckpt_trainer.data.concerns import Concern, Notice
from ckpt_trainer.data.endings import Closed, Endings
from ckpt_trainer.data.messages import END_THINK, THINK, Turn
from ckpt_trainer.data.omissions import Omissions
from ckpt_trainer.data.pieces import Piece, Sample
from ckpt_trainer.data.samples import Conversation
from ckpt_trainer.data.template import ANSWER, FOLLOWER, QUESTION, ChatTemplate, asking

_COMMON_MARKERS = re.compile(
    r"<\|(im_start|start_header_id|user|assistant|start)\|>|\[/INST\]|<start_of_turn>"
)
_ONLY_TAGS = re.compile(rf"(\s|{THINK}|{END_THINK})*")
_LEAD_CHARACTERS = 40  # enough to hold any special token


class ChatRenderer:
    def __init__(
        self,
        template: ChatTemplate,
        specials: re.Pattern[str],
        stops: Collection[str],
        end: str,
        train_on: TrainOn,
    ) -> None:
        self._template, self._specials, self._stops = template, specials, stops
        self._train_on = train_on
        self._endings, self._omissions = (
            Endings(template, specials, stops, end),
            Omissions(template),
        )
        self._completions = Completions(template)
        self._header = self._find_header()
        self.used_stops: set[str] = set()

    def is_formatted(self, text: str) -> bool:
        """Whether the text holds the start of an answer, as the template writes it."""
        return bool(self._header) and self._header in text

    def render(self, conversation: Conversation, notice: Notice) -> list[Sample]:
        if not self._template.has_images and (
            formatted := self._as_formatted(conversation, notice)
        ):
            return [formatted]
        samples: list[Sample] = []
        text, closed, previous = "", Closed("", ""), -1
        for number, prompt, answer in self._answers(conversation, notice):
            if samples and prompt.startswith(text):
                is_target = self._train_on == "all"
                samples[-1].pieces.append(Piece(prompt[len(text) :], is_target, closed.stop))
            else:
                samples.append(Sample(self._first_pieces(conversation, previous, prompt), True))
            text, closed, previous = prompt + answer.text, answer, number
            is_trained = conversation.turns[number].is_trained
            samples[-1].pieces.append(Piece(answer.text, is_trained, self._end_of(prompt)))
        if closed.trailer:
            samples[-1].pieces.append(Piece(closed.trailer, False, closed.stop))
        return samples

    def _answers(
        self, conversation: Conversation, notice: Notice
    ) -> Iterator[tuple[int, str, Closed]]:
        """Yield each answer that matters: its number, its prompt, and what the model writes."""
        template, turns, tools = self._template, conversation.turns, conversation.tools
        if not (numbers := self._choose(conversation, notice)):
            return
        messages = list(map(template.message, turns))
        prompts = template.render([messages[:n] for n in numbers], tools, True)
        wholes = template.render([messages[: n + 1] for n in numbers], tools, False)
        for number, prompt, whole in zip(numbers, prompts, wholes, strict=True):
            turn = turns[number]
            template.check_images(turns[:number], prompt)
            text = self._completions.of(turns[: number + 1], tools, prompt, whole, notice)
            yield number, prompt, self._closed(text, turn, notice)

    def _choose(self, conversation: Conversation, notice: Notice) -> list[int]:
        """Number the answers to render, and switch off those that cannot be trained."""
        turns = conversation.turns
        numbers = [n for n, turn in enumerate(turns) if turn.role == "assistant"]
        if not numbers or numbers[-1] < len(turns) - 1:
            notice(Concern.UNANSWERED)
        if self._train_on == "last_turn":
            numbers = numbers[-1:]
        for number in numbers:
            if turns[number].is_trained and turns[number].is_empty:
                notice(Concern.ANSWER_EMPTY, "An answer")
                turns[number].is_trained = False
        # Under "all", an answer that is switched off still has a prompt to train on.
        numbers = [n for n in numbers if turns[n].is_trained or self._train_on == "all"]
        while numbers and not self._has_prompt(conversation, numbers[0]):
            notice(Concern.PROMPT_MISSING)
            del numbers[0]
        if not numbers:
            return []
        omitted = self._omissions.of(conversation, numbers[-1])
        for what in omitted.context:
            notice(Concern.CONTEXT_DROPPED, what)
        for what in omitted.calls.values():
            notice(Concern.CALLS_DROPPED, what)
        return [number for number in numbers if number not in omitted.calls]

    def _has_prompt(self, conversation: Conversation, number: int) -> bool:
        earlier = conversation.turns[:number]
        if any(turn.role == "user" for turn in earlier):
            return True
        return bool(self._template.probe(earlier, prompting=True))  # many insist on a question

    def _closed(self, text: str, turn: Turn, notice: Notice) -> Closed:
        closed = self._endings.close(text, bool(turn.calls), notice)
        if turn.is_trained:
            self.used_stops.add(closed.stop)
            inner = closed.text.removesuffix(closed.stop)
            for stop in (closed.stop, *self._stops):
                if stop and stop in inner:
                    notice(Concern.STOPS_EARLY, stop)
        return closed

    def _end_of(self, prompt: str) -> str:
        opening = self._template.opening
        return opening if opening and prompt.endswith(opening) else prompt[-_LEAD_CHARACTERS:]

    def _first_pieces(self, conversation: Conversation, previous: int, prompt: str) -> list[Piece]:
        """Start a sample. Under "all", what earlier samples have trained is not trained again."""
        if self._train_on != "all" or previous < 0:
            return [Piece(prompt, self._train_on == "all")]
        turns = conversation.turns[: previous + 2]
        turns[-1] = replace(turns[-1], content=FOLLOWER)
        before, found, _ = self._template.text(turns, conversation.tools, True).partition(FOLLOWER)
        if not found or not prompt.startswith(before.rstrip()):
            return [Piece(prompt, False)]
        # At a special token, where a cut changes no other token.
        cut = max((token.end() for token in self._specials.finditer(before)), default=len(before))
        lead = prompt[:cut]
        return [Piece(lead, False), Piece(prompt[cut:], True, lead[-_LEAD_CHARACTERS:])]

    def _find_header(self) -> str:
        """Find the text between a question and its answer, if a special token makes it unique."""
        template = self._template
        whole = template.probe([asking(), Turn("assistant", ANSWER)]).partition(QUESTION)[2]
        header = template.opening.partition(THINK)[0].partition(END_THINK)[0]
        while not whole.startswith(header):
            header = header[:-1]
        is_unique = self._specials.search(header) or _COMMON_MARKERS.search(header)
        return header.strip() if is_unique else ""

    def _as_formatted(self, conversation: Conversation, notice: Notice) -> Sample | None:
        """Take a prompt as it is if it ends as the template would end it."""
        turns = conversation.turns
        questions = (turn.content for turn in turns if turn.role == "user")
        if not any(self.is_formatted(text) or _COMMON_MARKERS.search(text) for text in questions):
            return None
        prompt, opening = turns[0].content, self._template.opening
        is_complete = self.is_formatted(prompt) and (
            prompt.endswith(opening) or _ONLY_TAGS.fullmatch(prompt.rpartition(self._header)[2])
        )
        is_pair = [turn.role for turn in turns] == ["user", "assistant"] and not conversation.tools
        if not (is_complete and is_pair):
            notice(Concern.PROMPT_MARKED)
            return None
        notice(Concern.PROMPT_FORMATTED)
        # Its end becomes the template's own, for which the answer is written.
        prompt = prompt.rpartition(self._header)[0] + opening.lstrip()
        start = self._template.start_token
        prompt = prompt if prompt.startswith(start) else start + prompt
        stand_in = Conversation([asking(), turns[1]])
        for _, own, answer in self._answers(stand_in, notice):
            pieces = [Piece(prompt, self._train_on == "all")]
            return Sample(
                [*pieces, Piece(answer.text, turns[1].is_trained, self._end_of(own))], True
            )
        return None
