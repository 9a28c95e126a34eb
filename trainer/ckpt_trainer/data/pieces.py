"""From text to tokens, each marked as a target or not."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TARGET = 1 << 31  # the bit that marks a token which the loss counts
Tokens = NDArray[np.uint32]

_BARRIER = "\ue000"  # a private-use character, which forms no token with what follows it


class Piece(NamedTuple):
    text: str
    is_target: bool
    follows: str = ""  # the end of the text before it


class Sample(NamedTuple):
    pieces: list[Piece]
    is_templated: bool  # so that it holds its special tokens already


class PieceTokenizer:
    """Tokenizes piece by piece: at inference, no token spans the end of the prompt.

    A piece is tokenized behind the text that it follows, so that it gets no space in front from
    SentencePiece, and the tokens that it would have in the whole text wherever that is possible.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        (bare,), whole = self._ids(["a"]).values(), tokenizer("a").input_ids
        self._opening: list[int] = (
            whole[: whole.index(bare[0])] if bare and bare[0] in whole else []
        )

    def encode(self, batch: Sequence[Sample]) -> list[Tokens]:
        pieces = [piece for sample in batch for piece in sample.pieces]
        found = self._behind({(piece.follows, piece.text) for piece in pieces})
        joined = {(_BARRIER, text) for (_, text), ids in found.items() if ids is None}
        found |= self._behind(joined)
        alone = self._ids(text for key in joined if found[key] is None for text in key[1:])

        def ids_of(piece: Piece) -> list[int]:
            ids = found[piece.follows, piece.text]
            ids = found[_BARRIER, piece.text] if ids is None else ids
            return alone[piece.text] if ids is None else ids

        return [self._marked(sample, list(map(ids_of, sample.pieces))) for sample in batch]

    def _marked(self, sample: Sample, parts: list[list[int]]) -> Tokens:
        has_opening = sample.is_templated or parts[0][: len(self._opening)] == self._opening
        opening = [] if has_opening else self._opening
        tokens, start = np.array([*opening, *itertools.chain(*parts)], np.uint32), len(opening)
        for piece, ids in zip(sample.pieces, parts, strict=True):
            if piece.is_target:  # nothing precedes the first token to predict it from
                tokens[max(1, start) : start + len(ids)] |= TARGET
            start += len(ids)
        return tokens

    def _behind(self, pairs: set[tuple[str, str]]) -> dict[tuple[str, str], list[int] | None]:
        """Tokenize each text behind its lead. None where one token has parts of both."""
        ids = self._ids(each for lead, text in pairs for each in (lead, lead + text))
        found: dict[tuple[str, str], list[int] | None] = {}
        for lead, text in pairs:
            first, both = ids[lead], ids[lead + text]
            found[lead, text] = both[len(first) :] if both[: len(first)] == first else None
        return found

    def _ids(self, texts: Iterable[str]) -> dict[str, list[int]]:
        if not (distinct := list(set(texts))):
            return {}
        found = self._tokenizer(
            distinct,
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        return dict(zip(distinct, found["input_ids"], strict=True))
