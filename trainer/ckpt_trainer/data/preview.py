"""Samples as text again, so that a person can see what is trained."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ckpt_trainer.data.pieces import TARGET, Tokens

_REPEATED = re.compile(r"(<[^<>\s]{1,40}>)\1{3,}")  # as the tokens of an image are


@dataclass(frozen=True)
class Span:
    text: str
    tokens: int
    is_target: bool


def spans(tokens: Tokens, tokenizer: Any) -> tuple[Span, ...]:
    """Decode each run of targets, and each run between them."""
    ids, found, done, end = (tokens & (TARGET - 1)).tolist(), [], "", 0
    for is_target, run in itertools.groupby((tokens >= TARGET).tolist()):
        start, end = end, end + len(list(run))
        # From the start, since a decoder may drop the space in front of its first token.
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        own = text[len(done) :] if text.startswith(done) else tokenizer.decode(ids[start:end])
        found.append(Span(own, end - start, is_target))
        done = text
    return tuple(found)


def lines(sample: tuple[Span, ...], width: int, most: int) -> Iterator[str]:
    """Yield a labelled line for each of the first spans, without the middle of a long one."""
    for span in sample[:most]:
        text, half = _REPEATED.sub(_counted, span.text), width // 2
        if len(text) > width + 40:
            text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
        yield f"  {'TARGET ' if span.is_target else 'context'} | {text}"
    if len(sample) > most:
        yield f"  and {sum(span.tokens for span in sample[most:]):,} more tokens"


def _counted(run: re.Match[str]) -> str:
    return f"[{len(run[0]) // len(run[1]):,} x {run[1]}]"
