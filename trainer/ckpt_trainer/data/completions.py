"""What the model must write after a generation prompt, in order to say a turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckpt_trainer.data.concerns import Concern, Notice
from ckpt_trainer.data.messages import END_THINK, THINK, Turn
from ckpt_trainer.data.template import (
    ANSWER,
    FOLLOWER,
    REASONING,
    ChatTemplate,
    Tools,
    inline_thought,
    shared_length,
)

_REMEMBERED = 256


class Completions:
    """Remembers how a plain answer follows a prompt, where that takes several renderings."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._known: dict[object, tuple[str, list[tuple[Concern, str]]]] = {}

    def of(
        self, turns: Sequence[Turn], tools: Tools, prompt: str, whole: str, notice: Notice
    ) -> str:
        """Return what follows the prompt to say the last turn. `whole` has all the turns."""
        template, earlier, turn = self._template, turns[:-1], turns[-1]
        is_plain = turn.content and not (
            turn.reasoning or turn.thought or turn.calls or turn.others
        )
        if not is_plain or whole.startswith(prompt):
            return _Prompt(template, earlier, tools, prompt, notice).completion(turn, whole)
        key = (bool(tools), prompt[-len(template.opening) :], *(each.role for each in earlier[-3:]))
        if key not in self._known:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            concerns: list[tuple[Concern, str]] = []

            def keep(concern: Concern, detail: str = "") -> None:
                concerns.append((concern, detail))

            asked = _Prompt(template, earlier, tools, prompt, keep)
            self._known[key] = asked.completion(Turn("assistant", ANSWER)), concerns
        marked, concerns = self._known[key]
        for concern, detail in concerns:
            notice(concern, detail)
        is_trimmed = turn.content not in whole
        return marked.replace(ANSWER, turn.content.strip() if is_trimmed else turn.content, 1)


@dataclass(slots=True)
class _Prompt:
    template: ChatTemplate
    earlier: Sequence[Turn]
    tools: Tools
    text: str  # as inference renders it
    notice: Notice

    def completion(self, turn: Turn, whole: str | None = None) -> str:
        """Return the text that follows. `whole` is the template's text with this turn as the last.

        Mostly that is the rest of `whole`. But templates are written to show history, and some
        delete the reasoning from it, or start an answer there unlike their own prompt.
        """
        text = self._continuation(turn, whole)
        if text is None or not self._is_faithful(turn, text):
            text = self._rebuilt(turn, is_continued=text is not None)
        is_inlined = not (self.template.has_reasoning_field or turn.thought or self._opens_thought)
        if is_inlined and turn.reasoning and not self._closes_thought:
            self.notice(Concern.REASONING_INLINED)
        return text

    @property
    def _opens_thought(self) -> bool:
        return self.text[-32:].rstrip().endswith(THINK)

    @property
    def _closes_thought(self) -> bool:
        return self.text[-32:].rstrip().endswith(END_THINK)

    def _is_faithful(self, turn: Turn, text: str) -> bool:
        if turn.content.strip() not in text:
            return False
        if self._opens_thought and (END_THINK not in text or text.lstrip().startswith(THINK)):
            return False
        if self._closes_thought and (turn.reasoning or text.lstrip().startswith(THINK)):
            return False
        if not turn.reasoning:  # empty tags still tell the model not to reason
            has_own_way = self.template.has_reasoning_field or self._closes_thought
            return has_own_way or not turn.thought or END_THINK in text
        # Only before the answer, which may well repeat a short reasoning.
        follower = turn.calls[-1]["function"]["name"] if turn.calls else turn.content.strip()
        return turn.reasoning in text[: text.rfind(follower)]

    def _continuation(self, turn: Turn, whole: str | None = None) -> str | None:
        """Return what the template writes after its generation prompt, if it writes that at all."""
        whole = whole or self.template.text([*self.earlier, turn], self.tools)
        if whole.startswith(self.text):
            return whole[len(self.text) :]
        # Earlier turns may read differently once this one follows. Then only what comes after them
        # has to agree.
        shared = shared_length(whole, self.text)
        if not self.earlier or len(self.text) - shared <= len(self.template.opening) // 2:
            return None
        last = self.earlier[-1]
        marked = [*self.earlier[:-1], replace(last, content=last.content + FOLLOWER)]
        _, found, opening = self.template.text(marked, self.tools, True).rpartition(FOLLOWER)
        rest = self.template.text([*marked, turn], self.tools).rpartition(FOLLOWER)[2]
        return rest[len(opening) :] if found and rest.startswith(opening) else None

    def _rebuilt(self, turn: Turn, is_continued: bool) -> str:
        """Render the turn with marks, which no template rewrites, and put its own text there."""
        template, content = self.template, turn.content
        if template.has_reasoning_field and (turn.reasoning or not is_continued):
            marked = replace(turn, content=content and ANSWER, reasoning=REASONING, thought="")
            text = self._continuation(marked) or ""
            if REASONING in text and (turn.reasoning or text.lstrip().startswith(REASONING)):
                if not turn.reasoning:
                    self.notice(Concern.REASONING_EMPTY)
                return self._filled(text, content).replace(REASONING, turn.reasoning, 1)
        thought = self._thought(turn)
        marked = replace(turn, content=ANSWER if content else "", reasoning="", thought="")
        bare = self._continuation(marked)
        if bare is None or self._opens_thought:
            bare = self._without_lead(marked)
        if thought and content and not (turn.calls or self._opens_thought):
            return self._filled(bare, thought + content)
        return thought + self._filled(bare, content)

    def _thought(self, turn: Turn) -> str:
        """Write the reasoning in tags, as far as the prompt leaves that to the model."""
        if self._opens_thought:
            if not turn.reasoning:
                self.notice(Concern.REASONING_EMPTY)
            thought = inline_thought(turn) or f"{END_THINK}\n\n"
            rest = thought.lstrip().removeprefix(THINK)
            return rest.removeprefix(self.text.rpartition(THINK)[2])
        if self.template.has_reasoning_field or self._closes_thought:
            if turn.reasoning:
                self.notice(Concern.REASONING_DROPPED, self.template.way_to_reason)
            return ""
        return inline_thought(turn)

    def _without_lead(self, marked: Turn) -> str:
        """Return the turn's text from where a plain answer would have its first word."""
        plain = self.template.text([*self.earlier, Turn("assistant", ANSWER)], self.tools)
        is_plain = marked.content and not marked.calls and not marked.others
        whole = plain if is_plain else self.template.text([*self.earlier, marked], self.tools)
        lead = whole[: shared_length(whole, plain.partition(ANSWER)[0])]
        if self._opens_thought:  # the caller closes it, so the template's own closing tag goes
            closing = whole.find(END_THINK, max(0, len(lead) - len(END_THINK) + 1))
            return whole[closing + len(END_THINK) if closing >= 0 else len(lead) :]
        if lead[-16:].strip() not in self.text[-256:]:
            self.notice(Concern.PROMPT_DISAGREES)
        return whole[len(lead) :]

    def _filled(self, text: str, content: str) -> str:
        if content.strip() and ANSWER not in text:
            self.notice(Concern.CONTENT_DROPPED)
        return text.replace(ANSWER, content, 1)
