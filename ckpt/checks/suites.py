"""Which checks each command runs.

The checks that read values are imported where they are used: they need NumPy, which `inspect`
does not wait for.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from ckpt.checks import adapters, files, finding, models, names, sharding
from ckpt.checks.finding import Finding
from ckpt.checks.subject import Check, Subject

if TYPE_CHECKING:
    from ckpt.formats.scan import Scan

_FOLDER = (
    files.weights_readable,
    files.settings_readable,
    files.stale_weights,
    files.adapter_beside_model,
    files.manifest_sizes,
    sharding.tag,
    sharding.last_rank_present,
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


def headers(subject: Subject) -> list[Finding]:
    """Check headers and JSON. Of an unreadable file, what would follow is not reported."""
    checkpoint = subject.checkpoint
    specific: tuple[Check, ...] = _ADAPTER if checkpoint.kind == "adapter" else _MODEL
    if not subject.is_readable:
        specific = ()
    elif checkpoint.is_sharded:  # no loader reads those, so their names may be anything
        has_config = checkpoint.adapter_config is not None
        specific = _SHARDED_ADAPTER if has_config else (sharding.frozen_present,)
    return _run(subject, *_FOLDER, *specific)


def for_inspect(subject: Subject) -> list[Finding]:
    return headers(subject) + _run(subject, adapters.layers_by_name, sharding.state_readable)


def for_validate(subject: Subject, *, quick: bool) -> list[Finding]:
    """Run every check that needs no base, except that for an adapter's missing layers."""
    from ckpt.checks import contents, integrity, loading, resuming, tokens

    checkpoint, found = subject.checkpoint, headers(subject)
    checks: list[Check] = [tokens.vocabulary_present, tokens.tokens_have_rows]
    checks += [tokens.generation_stops, resuming.state_readable, sharding.state_readable]
    if not quick and subject.is_readable:
        damage = _run(subject, integrity.weight_bytes, contents.zero_body)
        found += damage
        checks.append(resuming.state_bytes)
        if checkpoint.kind == "adapter":
            checks += [] if damage else [contents.untrained, contents.partial_rows]
        elif not checkpoint.is_sharded and not finding.first_error(found):
            checks += [loading.fits_its_class, loading.tied_weights_equal]
    return list(dict.fromkeys(found + _run(subject, *checks)))


def adapter_values(subject: Subject) -> list[Finding]:
    """Check the values of an adapter that goes into an output, once its headers have passed."""
    from ckpt.checks import contents, integrity, shard_contents

    checks = (contents.zero_body, contents.untrained, contents.partial_rows)
    return _run(subject, shard_contents.weights, integrity.weight_bytes, *checks)


def model_values(subject: Subject) -> list[Finding]:
    """Check samples of a model's values. Its hashes are checked as it is copied."""
    from ckpt.checks import contents, shard_contents

    return _run(subject, shard_contents.weights, contents.zero_body)


def for_trainer_save(subject: Subject, scans: dict[Path, Scan], with_state: bool) -> list[Finding]:
    """Check another trainer's checkpoint without building a model, which a ZeRO-3 rank cannot."""
    from ckpt.checks import contents, integrity, resuming

    found = headers(subject) + _run(subject, adapters.layers_by_name)
    checks: list[Check] = [functools.partial(integrity.compare, scans=scans)]
    checks.append(sharding.state_readable)
    if with_state:
        checks += [resuming.missing_state, resuming.state_readable]
    if subject.is_readable and resuming.fault(found) is None:
        checks.append(contents.zero_body)
        if subject.checkpoint.kind == "adapter":
            checks.append(contents.untrained)
    return found + _run(subject, *checks)


def _run(subject: Subject, *checks: Check) -> list[Finding]:
    return sharding.pointing_to_shards(subject.checkpoint, finding.run(checks, subject))
