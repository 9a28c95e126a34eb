"""The inputs that both models run on, made by the output's own tokenizer and processor."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ckpt.processors import without_video
from ckpt.verify import classes, media, reference
from ckpt.verify.media import Inputs
from ckpt.verify.tokenizer import TEXTS
from ckpt.wording import cause

_LENGTH = 16
_KEPT_POSITIONS = 32
_IMAGE = ("pixel_values", "pixel_values_videos", "grid_thw")
_AUDIO = ("input_features", "input_values")


@dataclass(frozen=True)
class Probe:
    name: str
    inputs: Inputs
    method: str = "__call__"
    has_prompts: bool = False


class Prober:
    """Makes, for each kind of input, candidates from the most to the least like a user's."""

    def __init__(self, model: Any, folder: Path, tokenizer: Any, trust_remote_code: bool) -> None:
        self.remarks: list[str] = []
        self._model, self._config, self._tokenizer = model, model.config, tokenizer
        self._folder, self._trust = folder, trust_remote_code
        self._accepted = inspect.signature(model.forward).parameters
        self.takes_text = "input_ids" in self._accepted
        self._random = np.random.default_rng(0)

    def groups(self, prompts: Sequence[str]) -> list[list[Probe]]:
        groups, text = [], {}
        if self.takes_text:
            groups.append(self._texts(prompts))
            text = dict(groups[0][-1].inputs)
        elif prompts:
            self.remarks.append("The prompts were not run, because the model takes no text.")
        if any(name in self._accepted for name in _IMAGE):
            groups.append(list(self._images(text)))
        if any(name in self._accepted for name in _AUDIO):
            groups.append(list(self._sounds(text)))
        for probe in (probe for group in groups for probe in group):
            if type(self._model).__name__.endswith("MultipleChoice"):  # the rows are the choices
                probe.inputs.update({name: value[None] for name, value in probe.inputs.items()})
            if "bbox" in self._accepted and "input_ids" in probe.inputs:  # a document's layout
                boxes = torch.zeros(*probe.inputs["input_ids"].shape, 4, dtype=torch.long)
                probe.inputs.setdefault("bbox", boxes)
            if "decoder_input_ids" in self._accepted and probe.method == "__call__":
                probe.inputs["decoder_input_ids"] = self._decoder_ids(probe.inputs)
            if "use_cache" in self._accepted and probe.method == "__call__":
                probe.inputs["use_cache"] = False
        return groups

    def _decoder_ids(self, inputs: Inputs) -> torch.Tensor:
        rows = len(next(iter(inputs.values())))
        # A classifier picks the decoder's states by the positions of the encoder's tokens.
        if classes.has_task_head(type(self._model).__name__) and "input_ids" in inputs:
            return self._ids(rows, inputs["input_ids"].shape[1])
        return self._ids(rows)

    def _texts(self, prompts: Sequence[str]) -> list[Probe]:
        ids = self._ids(2)
        mask = torch.ones_like(ids)
        mask[0, -5:] = 0
        end = getattr(self._config, "eos_token_id", None)
        if getattr(self._config, "is_encoder_decoder", False) and isinstance(end, int):
            ids[0, -6] = ids[1, -1] = end % self._vocabulary()  # its classifier scores this token
        pad = getattr(self._config.get_text_config(), "pad_token_id", None)
        if isinstance(pad, int) and 0 <= pad < self._vocabulary():
            ids[0, -5:] = pad
        random = [
            Probe(
                "a padded batch of random tokens", self._known(input_ids=ids, attention_mask=mask)
            ),
            Probe("random tokens", {"input_ids": ids[1:]}),
        ]
        if self._tokenizer is None:
            return random
        texts = [*TEXTS, *prompts]
        name = "a padded batch of texts" + (" with the prompts" if prompts else "")
        rows = [self._tokenizer(text)["input_ids"] for text in texts]
        if self._tokenizer.chat_template:
            chats = self._attempt("The chat template", lambda: self._chats(prompts or TEXTS[:1]))
            rows += chats or []
            name += ", plain and in the chat template" if chats else ""
        return [Probe(name, self._padded(rows), has_prompts=True), *random]

    def _chats(self, texts: Sequence[str]) -> list[list[int]]:
        chats = [[{"role": "user", "content": text}] for text in texts]
        render = self._tokenizer.apply_chat_template
        rendered = [render(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
        return list(self._tokenizer(rendered, add_special_tokens=False)["input_ids"])

    def _padded(self, rows: list[list[int]]) -> Inputs:
        limit = getattr(self._config.get_text_config(), "max_position_embeddings", None) or 0
        if limit > 2:  # some models keep two positions for padding
            rows = [row[: limit - 2] for row in rows]
        if self._tokenizer.pad_token_id is None:  # as a user has to, before batching
            self._tokenizer.pad_token = self._tokenizer.convert_ids_to_tokens(
                self._tokenizer.eos_token_id or 0
            )
        batch = self._tokenizer.pad(
            {"input_ids": rows}, return_attention_mask=True, return_tensors="pt"
        )
        # The logits of a long prompt would take gigabytes, and its last ones depend on all of it.
        ends = [row.nonzero()[-_KEPT_POSITIONS:, 0] for row in batch["attention_mask"]]
        return self._known(**batch, logits_to_keep=torch.cat(ends).unique())

    def _images(self, text: Inputs) -> Iterator[Probe]:
        yield from self._processed("an image through the processor", self._processed_image)
        for inputs in media.images(self._config, self._noise):
            yield from self._random_medium("a random image", "image", inputs, text)

    def _sounds(self, text: Inputs) -> Iterator[Probe]:
        yield from self._processed("a sound through the processor", self._processed_sound)
        for inputs in media.sounds(self._config, self._noise):
            yield from self._random_medium("a random sound", "audio", inputs, text)

    def _processed(self, name: str, make: Callable[[], Inputs]) -> Iterator[Probe]:
        has_processor = any(self._folder.glob("*processor_config.json"))
        if has_processor and (inputs := self._attempt("The processor", make)):
            yield Probe(name, inputs)

    def _random_medium(self, name: str, kind: str, inputs: Inputs, text: Inputs) -> Iterator[Probe]:
        """Offer it to the whole model, unless the text would need placeholders, then to a tower."""
        has_placeholder = any(hasattr(self._config, f"{kind}_token_{n}") for n in ("id", "index"))
        if text:
            inputs = inputs | {"qformer_input_ids": text["input_ids"]}
        known = self._known(**inputs)
        if known.keys() & {*_IMAGE, *_AUDIO} and not (has_placeholder and text):
            yield Probe(name, text | known)
        method = f"get_{kind}_features"
        for prefix, holder in (("base_model.", self._model.base_model), ("", self._model)):
            if hasattr(holder, method):
                accepted = inspect.signature(getattr(holder, method)).parameters
                known = {key: value for key, value in inputs.items() if key in accepted}
                if known.keys() & {*_IMAGE, *_AUDIO}:
                    yield Probe(f"{name}, in its encoder only", known, prefix + method)
                    return

    def _processed_image(self) -> Inputs:
        from PIL import Image

        image = Image.fromarray(self._random.integers(0, 256, (56, 84, 3), dtype=np.uint8))
        return self._process("image", "images", image)

    def _processed_sound(self) -> Inputs:
        return self._process("audio", "audio", self._noise(16_000).numpy() / 4)

    def _process(self, kind: str, argument: str, medium: Any) -> Inputs:
        # A model's own code decides for itself what it loads.
        loader = transformers.AutoProcessor if self._trust else without_video(self._folder)
        processor = loader.from_pretrained(self._folder, trust_remote_code=self._trust)
        if not self.takes_text or not hasattr(processor, "tokenizer"):
            part = "image_processor" if kind == "image" else "feature_extractor"
            return self._known(**getattr(processor, part, processor)(medium, return_tensors="pt"))
        placeholder = str(getattr(processor, f"{kind}_token", ""))
        text = placeholder + TEXTS[0]
        if getattr(processor, "chat_template", None):
            content = [{"type": kind}, {"type": "text", "text": TEXTS[0]}]
            chat = [{"role": "user", "content": content}]
            rendered = processor.apply_chat_template(chat, tokenize=False)
            if placeholder in rendered:  # a template for text alone leaves it out
                text = rendered
        return self._known(**processor(text=[text], return_tensors="pt", **{argument: [medium]}))

    def _attempt(self, what: str, make: Callable[[], Any]) -> Any:
        try:
            return make()
        except Exception as error:  # a missing package, or one that wants another kind of input
            self.remarks.append(f"{what} was not run ({cause(error)}).")
            return None

    def _known(self, **inputs: Any) -> Inputs:
        return {name: value for name, value in inputs.items() if name in self._accepted}

    def _noise(self, *shape: int) -> torch.Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, dtype=np.float32))

    def _vocabulary(self) -> int:
        table = reference.embeddings(self._model)
        if table is not None:
            return len(table.weight)
        return getattr(self._config.get_text_config(), "vocab_size", None) or 2

    def _ids(self, rows: int, length: int = _LENGTH) -> torch.Tensor:
        """Draw ordinary tokens: a placeholder for an image would call for one."""
        sections = (vars(self._config), vars(self._config.get_text_config()))
        special = [v for s in sections for k, v in s.items() if "_token_i" in k and type(v) is int]
        tokens = np.setdiff1d(np.arange(self._vocabulary()), special)
        return torch.from_numpy(self._random.choice(tokens, (rows, length)))
