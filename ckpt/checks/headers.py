"""The checks that read no tensor data, which is all that `inspect` runs."""

from __future__ import annotations

from ckpt.checks import adapters, files, finding, models, names, sharding
from ckpt.checks.finding import Finding
from ckpt.checks.subject import Check, Subject

_FOLDER = (
    files.weights_readable,
    files.settings_readable,
    files.stale_weights,
    files.adapter_beside_model,
    files.manifest_sizes,
    sharding.tag,
)
_ADAPTER = (
    names.wrappers,
    names.double_wrap,
    names.adapter_keys,
    adapters.structure,
    adapters.settings,
    adapters.saved_modules,
    adapters.side_weights,
    adapters.base_findable,
)
_MODEL = (
    names.wrappers,
    names.double_wrap,
    names.lora_inside_model,
    models.shapes,
    models.completeness,
    models.quantization,
    models.vocabulary_size,
    models.remote_code,
)
_SHARDED_ADAPTER = (adapters.structure, adapters.settings, adapters.base_findable)


def check(subject: Subject) -> list[Finding]:
    """An unreadable file is one finding: what would follow from it is not reported."""
    specific: tuple[Check, ...] = _ADAPTER if subject.checkpoint.kind == "adapter" else _MODEL
    if subject.checkpoint.is_sharded:  # no loader reads those, so their names may be anything
        has_config = subject.checkpoint.adapter_config is not None
        specific = _SHARDED_ADAPTER if has_config else (sharding.frozen_present,)
    found = finding.run([*_FOLDER, *(specific if subject.is_readable else ())], subject)
    return sharding.pointing_to_shards(subject.checkpoint, found)
