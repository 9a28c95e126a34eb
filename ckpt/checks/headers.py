"""The checks that read no tensor data, which is all that `inspect` runs."""

from __future__ import annotations

from ckpt.checks import adapters, files, finding, models, names
from ckpt.checks.finding import Finding
from ckpt.checks.subject import Subject

_FOLDER = (
    files.weights_readable,
    files.settings_readable,
    files.stale_weights,
    files.adapter_beside_model,
    files.manifest_sizes,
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


def check(subject: Subject) -> list[Finding]:
    """An unreadable file is one finding: what would follow from it is not reported."""
    specific = _ADAPTER if subject.checkpoint.kind == "adapter" else _MODEL
    return finding.run([*_FOLDER, *(specific if subject.is_readable else ())], subject)
