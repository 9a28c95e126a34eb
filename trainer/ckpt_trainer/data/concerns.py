"""What rows say and their tokens do not: each kind with a count and a first example."""

from __future__ import annotations

import enum
from collections import Counter
from typing import Protocol

from ckpt import wording

_MOST_KINDS = 40  # a template's complaint may be another for each row


class Concern(enum.Enum):
    """Each value is the warning's text, in which `{}` stands for a detail."""

    REASONING_DROPPED = (
        "The chat template leaves out the reasoning of these answers, so it is not trained. To "
        "train it, set {}"
    )
    REASONING_INLINED = (
        "The chat template has no place for reasoning_content, so the reasoning is trained at the "
        "start of the answer, between <think> and </think>"
    )
    REASONING_EMPTY = (
        "The generation prompt opens the model's reasoning, and these answers have none, so the "
        "model learns to close it at once"
    )
    CALLS_DROPPED = (
        "The chat template leaves out {}, so those turns are not trained. Set a chat_template "
        "that writes them"
    )
    TOOLS_REJECTED = (
        "Rows with tool calls or results are left out, since {}. Set a chat_template that takes "
        "such rows"
    )
    CONTEXT_DROPPED = "The chat template leaves out {}, so the model answers without seeing that"
    CONTENT_DROPPED = "The chat template leaves out the text of an answer, so that is not trained"
    CALL_UNREADABLE = "{} not a JSON object, and will be trained as text"
    PROMPT_DISAGREES = (
        "The chat template starts an answer in another way than its generation prompt does. The "
        "answer is trained after that prompt: check it with --dry-run"
    )
    END_IS_TEXT = (
        "The chat template ends a turn with {!r}, which is no token of this tokenizer, so answers "
        "end with its end token instead. To keep the template's, list it in new_special_tokens"
    )
    STOPS_EARLY = "An answer holds {!r} before its end, and generation will stop there"
    PROMPT_FORMATTED = "The prompt is in the chat template's format already, so it is used as it is"
    PROMPT_MARKED = (
        "A prompt holds the markers of a chat format, and goes through the chat template again. "
        "If it is formatted already, give its turns as messages"
    )
    TEXT_FORMATTED = (
        "The text is a formatted conversation, and all of it is trained, prompts included. To "
        "train only the answers, give its turns as messages"
    )
    PROMPT_EMPTY = "The prompt is empty, so the model learns to answer nothing in particular"
    PROMPT_MISSING = "An answer comes before any question, and is not trained"
    ANSWER_EMPTY = "{} is empty, and is not trained"
    UNANSWERED = "Messages that no answer follows are left out"
    REJECTED = "Rows with `{}: false` are bad examples, and are left out"
    LABEL_ZERO = (
        "Rows with `{}: 0` are trained like any other. If 0 marks a bad example, write false"
    )
    WEIGHT_IGNORED = (
        "A turn's `{}` is not followed: only answers can be switched on and off, and all targets "
        "weigh the same"
    )
    COLUMN_IGNORED = "The column {} is not read, so what it says has no part in training"
    IMAGE_UNPLACED = (
        "No <image> in the text says where the images belong, so they go before the first question"
    )
    CUT = "Samples are cut at {} tokens, and lose targets. Raise max_length, or set too_long: drop"
    TOO_LONG = "Samples of more than {} tokens are left out. Raise max_length to keep them"


class Notice(Protocol):
    def __call__(self, concern: Concern, detail: str = "") -> None: ...


class Concerns:
    """Counts rows, however often one row gives cause."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[Concern, str]]()
        self._first: dict[tuple[Concern, str], str] = {}
        self._latest: dict[tuple[Concern, str], str] = {}

    def add(self, place: str, concern: Concern, detail: str = "") -> None:
        key = (concern, detail)
        if key not in self._counts and len(self._counts) >= _MOST_KINDS:
            key = next((each for each in self._counts if each[0] is concern), key)
        if self._latest.get(key) != place:
            self._latest[key] = place
            self._first.setdefault(key, place)
            self._counts[key] += 1

    def is_first_example(self, place: str) -> bool:
        return place in self._first.values()

    def warnings(self) -> list[str]:
        return [
            f"{concern.value.format(detail)}. In {wording.count(count, 'row')}, first at "
            f"{self._first[concern, detail]}."
            for (concern, detail), count in self._counts.items()
        ]
