"""Names that carry the attribute or key under which something else held the model."""

import re
from collections.abc import Collection

from ckpt.formats import keys

_HEAD = re.compile(r"(.*\.|)(?:lm_head|embed_out|score|classifier|qa_outputs)\.weight")


def prefix_of(names: Collection[str]) -> str:
    """What precedes every name because of a holder, such as `model.`.

    A head is at a model's top, so it shows where that is. PEFT's prefix is left to `keys`.
    """
    heads = (match for match in map(_HEAD.fullmatch, names) if match)
    prefix = min((match[1] for match in heads), key=len, default="")
    is_holder = keys.PREFIX not in prefix and all(name.startswith(prefix) for name in names)
    return prefix if is_holder else ""
