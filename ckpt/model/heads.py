"""Changes to a model's outline: a task head, another vocabulary size."""

from __future__ import annotations

from dataclasses import replace

from ckpt import wording
from ckpt.engine.recipes import AssignTokens, Round
from ckpt.errors import CkptError
from ckpt.model import modelconfig
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import ParameterMap, Shape, Shapes


def is_task_class(model_class: str | None) -> bool:
    """Whether the class puts a head of its own on a pretrained model."""
    return (model_class or "").endswith(("Classification", "QuestionAnswering", "MultipleChoice"))


def label_count(head: Shapes) -> int | None:
    rows = {name: shape[0] for name, shape in head.items() if len(shape) == 2}
    last = (number for name, number in rows.items() if name.endswith("out_proj.weight"))
    return next(last, min(rows.values(), default=None))


def set_labels(draft: Draft, head: Shapes) -> None:
    """Make the number of labels in the config that of the head's rows."""
    labels, config = label_count(head), draft.config
    if labels and labels != len(config.get("id2label") or range(config.get("num_labels") or 2)):
        config["id2label"] = {str(n): f"LABEL_{n}" for n in range(labels)}
        config["label2id"] = {f"LABEL_{n}": n for n in range(labels)}
        for stale in ("num_labels", "_num_labels", "problem_type"):
            config.pop(stale, None)


def change_class(draft: Draft, parameters: ParameterMap) -> None:
    """Become the class that was trained, and drop the old class's head."""
    before = modelconfig.architecture(draft.config)
    if parameters.model_class in (None, before):
        return
    old = draft.describe(before, draft.config, parameters.shapes) if before else None
    dropped = sorted(old.used_keys() - parameters.used_keys()) if old else []
    dropped = [key for key in dropped if draft.recipes.pop(key, None)]
    draft.config["architectures"] = [parameters.model_class]
    without = f", without {wording.some(dropped)}" if dropped else ""
    draft.note(
        f"The adapter brings its own head: the result is a {parameters.model_class}{without}."
    )


def resize_vocabulary(draft: Draft, adapter_name: str, parameters: ParameterMap, rows: int) -> None:
    """Bring the config, and the tensors that the adapter did not save, to `rows` tokens."""
    before = modelconfig.vocabulary_size(draft.config)
    for section in modelconfig.text_sections(draft.config):
        section.update({k: rows for k in modelconfig.VOCABULARY_KEYS if section.get(k) == before})
    draft.note(f"The vocabulary goes from {before:,} to {rows:,} tokens.")

    shapes = draft.shapes()
    described = parameters.model_class and draft.describe(
        parameters.model_class, draft.config, shapes
    )
    if described:
        stored_parameters = (
            (described.stored_parameters[name].key, shape)
            for name, shape in described.expected.items()
        )
        wanted = {key: shape for key, shape in stored_parameters if key and key in shapes}
    else:
        wanted = {
            key: (rows, *shape[1:]) for key, shape in shapes.items() if shape[:1] == (before,)
        }
    for key, shape in wanted.items():
        if shape == shapes[key] or before not in shapes[key] or rows not in shape:
            continue
        # transformers cuts rows off the end, and continues this one buffer with zeros.
        if shape > shapes[key] and key != "final_logits_bias":
            raise CkptError(
                "vocab-mismatch",
                f"{adapter_name} has {rows:,} tokens, but did not save {key}, which has "
                f"{before:,} in {draft.name}. The new rows were made during training and are lost.",
                "Merge into the resized model that the run started from, if it was saved. "
                "Otherwise train again with the embedding and the head in modules_to_save.",
            )
        resize(draft, key, shape)


def resize(draft: Draft, key: str, shape: Shape) -> None:
    recipe = draft.recipes[key]
    # These name their rows, which more rows at the end leave where they are.
    can_grow = all(isinstance(update, AssignTokens | Round) for update in recipe.updates)
    if recipe.updates and not (can_grow and shape[0] > recipe.shape[0]):
        message = f"One adapter changes {key}, and a later one resizes it without saving it."
        raise CkptError("adapter-unsupported", message, "Merge the adapters one at a time.")
    draft.recipes[key] = replace(recipe, source=recipe.source.resized(*shape))


def add_trunk_prefix(draft: Draft, parameters: ParameterMap) -> None:
    """Prefix a bare trunk's names: without that, transformers 4 ignores a head beside it."""
    renames = {
        stored_as.key: name
        for name, stored_as in parameters.stored_parameters.items()
        if stored_as.key in draft.recipes and name == f"{parameters.trunk}.{stored_as.key}"
    }
    if renames and draft.recipes.keys() - parameters.shapes.keys():
        draft.recipes = {renames.get(key, key): recipe for key, recipe in draft.recipes.items()}
        draft.note(
            f"The base's tensors get the prefix `{parameters.trunk}.`, to stand beside a head."
        )


def check_loadable(
    draft: Draft, adapter_name: str, parameters: ParameterMap, base_config: dict[str, object]
) -> None:
    """Raise if transformers would now find a tensor missing or misshapen that it did not before."""
    base_class = modelconfig.architecture(base_config) or parameters.model_class
    model_class = modelconfig.architecture(draft.config) or parameters.model_class
    if not (parameters.model_class and base_class and model_class):
        return
    after = draft.describe(model_class, draft.config, draft.shapes())
    before = draft.describe(base_class, base_config, parameters.shapes)
    if after is None:
        return
    # What a base lacks of a head was random in training, whatever its config calls it.
    known = before.faults() if before and not is_task_class(model_class) else {}
    for name, fault in after.faults().items():
        if name in known and base_class == model_class:
            continue
        if fault is None:
            raise CkptError(
                "saved-module-missing",
                f"A {model_class} needs {name}, which is neither in {draft.name} nor in "
                f"{adapter_name}. It was random during training, and is lost.",
                "Train again with that module in modules_to_save.",
            )
        raise CkptError(
            "base-mismatch",
            f"With {adapter_name} merged, {name} would be {wording.shape(fault)}, and the config "
            f"of {draft.name} calls for {wording.shape(after.expected[name])}.",
            "Give the model that it was trained on with --base.",
        )
