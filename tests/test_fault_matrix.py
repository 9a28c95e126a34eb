"""Every fault of `fixtures/faults.py` against every command that reads a model or an adapter.

A row gives the one finding of `validate`. Unless it says otherwise, `inspect` reports the same,
and every other command is refused with that code. `merge` and `stack` get a faulty model as base.
"""

import json
import re
import shutil
from dataclasses import dataclass

import pytest

import ckpt
from fixtures import faults, tiny
from tests.helpers import assert_same_tensors, codes, contents


@dataclass(frozen=True)
class Refused:
    """Exit status 1, and nothing is written."""

    code: str
    says: str = ""


@dataclass(frozen=True)
class Writes:
    warning: str | None = None
    as_if_healthy: bool = True  # the tensors are those that the healthy input gives
    remains: str | None = None  # what `validate` finds in the output


class Differs:
    """The fields of a diff against the healthy input that are not empty."""

    def __init__(self, *fields):
        self.fields = set(fields)


REPAIRED = UNAFFECTED = Writes()
SAME, CONFIG, VALUES = Differs(), Differs("config"), Differs("changed")


def warns(code, as_if_healthy=True):
    """The fault is reported, and is still in the output."""
    return Writes(code, as_if_healthy, remains=code)


def row(code, severity="error", *, says="", in_headers=True, writers=None, **outcomes):
    """`writers` stands for merge, stack and recover, and `says` is a pattern for their error."""
    writers = writers or Refused(code, says)
    return {
        "validate": (code, severity),
        "inspect": [code] if in_headers else [],
        "merge": writers,
        "stack": writers,
        "stack_later": outcomes.get("stack", writers),
        "recover": writers,
        "diff": Refused(code),
        **outcomes,
    }


def base_row(code, severity="error", **outcomes):
    """For a fault that `stack` does not meet, since it needs only the shapes under the LoRA."""
    return row(code, severity, **{"stack": UNAFFECTED, **outcomes})


def carried_over(code, severity, diff):
    """A merge or a repair may pass on an error in a companion file, but never without a word."""
    outcome = warns(code) if severity == "error" else Writes(remains=code)
    return base_row(code, severity, in_headers=False, writers=outcome, diff=diff)


def repaired(code, severity="error"):
    return row(code, severity, writers=REPAIRED, diff=SAME)


def unsupported(says, diff=CONFIG):
    return row("adapter-unsupported", "note", says=says, diff=diff)


def alters_base(says):
    code = "adapter-alters-base"
    return row(code, "warning", says=says, recover=warns(code), diff=CONFIG)


def base_unresolved():
    code = "base-unresolved"
    without_a_base = Writes(remains=code)
    return row(
        code,
        "warning",
        merge=Refused(code, "--base"),
        stack=without_a_base,
        stack_later=UNAFFECTED,
        recover=without_a_base,
        diff=CONFIG,
    )


def in_the_values(code, severity="error", diff=VALUES, **outcomes):
    return row(code, severity, in_headers=False, diff=diff, **outcomes)


REMOVED, RESHAPED, ADDED = Differs("removed"), Differs("reshaped"), Differs("added")

OF_A_MODEL = {
    "no-weights": row("no-weights"),
    "empty-file": row("file-empty"),
    "cut-file": row("file-truncated"),
    "cut-config": row("file-corrupt"),
    "zeroed-tail": in_the_values("file-corrupt", stack=UNAFFECTED),
    "flipped-bit-in-a-zip": in_the_values("file-corrupt", stack=UNAFFECTED),
    "pickle-named-safetensors": row("wrong-format"),
    "tokenizer-is-an-lfs-pointer": carried_over("lfs-pointer", "error", SAME),
    "pickled-module": row("pickle-unsafe"),
    "lost-shard": row("shard-missing"),
    "lost-index": row("index-mismatch"),
    "foreign-shard": row("index-mismatch"),
    "single-file-beside-shards": base_row(
        "stale-weights", "warning", writers=Writes("stale-weights"), diff=SAME
    ),
    "adapter-beside-it": base_row(
        "adapter-beside-model", "warning", writers=Writes("adapter-beside-model"), diff=SAME
    ),
    "byte-order-mark": repaired("json-bom", "note"),
    "zero-size": base_row("tensor-zero-size", diff=RESHAPED),
    "flattened": row("tensor-flattened", stack=Refused("base-mismatch"), diff=RESHAPED),
    "lost-tensor": base_row("tensor-missing", diff=REMOVED),
    "lost-head": base_row("tensor-missing", diff=REMOVED),
    "more-layers-in-the-config": base_row("tensor-missing", diff=CONFIG),
    "infinite-norms": in_the_values(
        "tensor-nonfinite",
        stack=UNAFFECTED,
        # Tensors that no adapter touches are copied, and their values are not looked at.
        writers=Writes(as_if_healthy=False, remains="tensor-nonfinite"),
        diff=Differs("changed", "retyped"),
    ),
    "ddp-prefix": repaired("key-wrapper"),
    "peft-prefix": repaired("key-wrapper"),
    "ddp-inside-compile": repaired("key-wrapper"),
    "compile-inside-ddp": repaired("key-wrapper"),
    "lora-inside": base_row("lora-embedded", writers=Refused("alpha-unknown"), diff=ADDED),
    "only-a-norm": row("model-partial", stack=Refused("adapter-unmatched"), diff=REMOVED),
    "only-the-head": row("model-partial", stack=Refused("adapter-unmatched"), diff=REMOVED),
    "grown-tokenizer": carried_over("vocab-mismatch", "error", SAME),
    "other-vocabulary-in-the-config": base_row("vocab-mismatch", diff=CONFIG),
    "tied-in-the-config-only": carried_over("tie-conflict", "warning", CONFIG),
    "other-end-tokens": carried_over("eos-mismatch", "warning", SAME),
    "lost-config": base_row(
        "companion-missing", "warning", writers=warns("companion-missing"), diff=CONFIG
    ),
    "lost-vocabulary": carried_over("companion-missing", "warning", SAME),
    "lost-code": base_row("remote-code-missing", writers=warns("remote-code-missing"), diff=CONFIG),
    "quantized-in-the-config-only": base_row("quant-config-stale", diff=CONFIG),
}
OF_AN_ADAPTER = {
    "no-weights": row("no-weights"),
    "no-tensors": row("adapter-empty"),
    "misnamed-file": repaired("adapter-misnamed"),
    "lost-config": row(
        "adapter-config-missing", says="--alpha", merge=Refused("base-unresolved"), diff=CONFIG
    ),
    "other-rank": row("adapter-config-mismatch", says="rank 4"),
    "rank-as-text": row("adapter-config-mismatch", says="type"),
    "alpha-of-0": row(
        "adapter-config-mismatch", says="lora_alpha of 0", diff=Differs("changed", "config")
    ),
    "alpha-of-null": row("adapter-config-mismatch", says="not set"),
    "broken-pattern": row("adapter-config-mismatch", says="regular expression"),
    "dora-without-magnitudes": row("adapter-config-mismatch", says="DoRA"),
    "unknown-option": row(
        "adapter-config-newer",
        "warning",
        writers=Writes("adapter-config-newer"),
        recover=warns("adapter-config-newer"),
        diff=CONFIG,
    ),
    "config-of-ia3": row("adapter-config-mismatch", says="IA3"),
    "frod": unsupported("FRoD"),
    "prefix-tuning": unsupported("prefix tuning"),
    "alora": unsupported("aLoRA"),
    "replication-of-text": row("adapter-config-mismatch", says="no range"),
    "unknown-initialisation": unsupported("future"),
    "loftq": alters_base("LoftQ"),
    "pissa": alters_base("PiSSA"),
    "lost-saved-module": row("saved-module-missing", says="lm_head", diff=CONFIG),
    "base-is-gone": base_unresolved(),
    "base-on-windows": base_unresolved(),
    "zero-size": row("tensor-zero-size"),
    # Only the shapes of the base prove them whole, and a later stage was not trained on that.
    "flattened": row("tensor-flattened", writers=REPAIRED, stack_later=Refused("tensor-flattened")),
    "one-ranks-slices": row(
        "tensor-flattened", says="cannot be recovered", stack_later=Refused("tensor-flattened")
    ),
    "lost-a": row("tensor-missing"),
    "lost-b": row("tensor-missing"),
    "lost-layer": row("tensor-missing", diff=REMOVED),
    "all-nan": in_the_values("tensor-nonfinite"),
    "all-infinite": in_the_values("tensor-nonfinite"),
    "one-nan": in_the_values("tensor-nonfinite", says="q_proj"),
    "untrained": in_the_values("adapter-untrained"),
    "partly-untrained": in_the_values(
        "adapter-untrained",
        "warning",
        writers=Writes("adapter-untrained", as_if_healthy=False),
        recover=warns("adapter-untrained", as_if_healthy=False),
    ),
    "one-ranks-rows": in_the_values(
        "adapter-partial-rows",
        "warning",
        writers=Writes("adapter-partial-rows", as_if_healthy=False),
        recover=warns("adapter-partial-rows", as_if_healthy=False),
    ),
    "checkpointing-wrapper": repaired("key-wrapper"),
    "doubled-prefix": repaired("key-double-wrap"),
    "lost-prefix": repaired("key-prefix-missing"),
    "prefix-after-the-trunk": repaired("key-prefix-missing"),
    "name-in-the-keys": repaired("key-adapter-name", "warning"),
    "side-file": row("side-weights", "warning", recover=Writes(remains="side-weights"), diff=ADDED),
    "other-module-names": in_the_values("adapter-unmatched", diff=Differs("added", "removed")),
    "stray-tensor": in_the_values("adapter-unmatched", says="nowhere", diff=ADDED),
    "unknown-factor": unsupported("lora_E", diff=ADDED),
    "bias-that-the-base-lacks": in_the_values(
        "adapter-unsupported", "note", says="no bias", diff=ADDED
    ),
    "narrower-base": in_the_values("base-mismatch", diff=RESHAPED),
    "one-wider-factor": in_the_values("base-mismatch", says=r"\[32, 33\]", diff=RESHAPED),
    "saved-tensor-of-another-shape": in_the_values("base-mismatch", says="norm", diff=ADDED),
    "grown-tokenizer": in_the_values(
        "vocab-mismatch", stack=warns("vocab-mismatch"), recover=warns("vocab-mismatch"), diff=SAME
    ),
}
MATRIX = {"base": OF_A_MODEL, "adapter": OF_AN_ADAPTER}
FAULTS = {"base": faults.OF_A_MODEL, "adapter": faults.OF_AN_ADAPTER}


def copy_inputs(source, folder):
    shutil.copytree(source / "base", folder / "base")
    for name in ("adapter", "other"):
        config = shutil.copytree(source / name, folder / name) / "adapter_config.json"
        tiny.edit_json(config, base_model_name_or_path=str(folder / "base"))


@pytest.fixture(scope="module")
def healthy(originals, tmp_path_factory):
    """The inputs without a fault, and what each writer makes of them."""
    folder = tmp_path_factory.mktemp("healthy")
    shutil.copytree(originals / "base", folder / "base")
    shutil.copytree(originals / "adapter", folder / "adapter")
    tiny.save_adapter(folder / "other", folder / "base", seed=2)
    ckpt.merge(folder / "adapter", output=folder / "merge")
    ckpt.stack(folder / "adapter", folder / "other", output=folder / "stack")
    ckpt.stack(folder / "other", folder / "adapter", output=folder / "stack_later")
    return folder


@pytest.fixture(
    scope="module",
    params=[(subject, name) for subject, named in FAULTS.items() for name in named],
    ids="-".join,
)
def broken(request, healthy, tmp_path_factory):
    """The faulty folder among its healthy neighbours, its row, and all that they hold."""
    subject, name = request.param
    folder = tmp_path_factory.mktemp("broken")
    copy_inputs(healthy, folder)
    shutil.copytree(folder / subject, folder / "before")
    FAULTS[subject][name](folder / subject)
    yield folder / subject, MATRIX[subject][name], contents(folder)
    shutil.rmtree(folder)


@pytest.fixture
def case(broken):
    faulty, expected, before = broken
    yield faulty, expected
    assert contents(faulty.parent) == before, "the command changed its inputs"


def assert_refused(outcome, command, *arguments):
    result = command(*arguments, "--json", status=1)
    error = json.loads(result.stdout)["error"]
    assert error["code"] == outcome.code, error
    assert error["fix"]
    assert re.search(outcome.says, f"{error['message']} {error['fix']}")
    assert outcome.code in result.stderr


def test_every_row_has_its_fault():
    assert {k: v.keys() for k, v in MATRIX.items()} == {k: v.keys() for k, v in FAULTS.items()}


def test_validate(case, command):
    faulty, expected = case
    _, severity = expected["validate"]
    report = command("validate", faulty, "--json", status=int(severity == "error"))
    (found,) = json.loads(report.stdout)["findings"]
    assert (found["code"], found["severity"]) == expected["validate"]
    assert str(faulty) in found["message"]
    assert found["fix"]
    strict = command("validate", faulty, "--strict", status=int(severity != "note"))
    assert found["code"] in strict.stdout


def test_inspect(case, command):
    faulty, expected = case
    findings = json.loads(command("inspect", faulty, "--json").stdout)["findings"]
    assert [each["code"] for each in findings] == expected["inspect"]
    text = command("inspect", faulty).stdout
    assert all(code in text for code in expected["inspect"])


@pytest.mark.parametrize("writer", ["merge", "stack", "stack_later", "recover"])
def test_writing(writer, case, healthy, command, tmp_path):
    faulty, expected = case
    outcome, out = expected[writer], tmp_path / "new/out"
    adapter, other = faulty.with_name("adapter"), faulty.with_name("other")
    base = ["--base", faulty] if faulty.name == "base" else []
    arguments = {
        "merge": ["merge", adapter, *base],
        "stack": ["stack", adapter, other, *base],
        "stack_later": ["stack", other, adapter, *base],
        "recover": ["recover", faulty],
    }[writer]
    if isinstance(outcome, Refused):
        assert_refused(outcome, command, *arguments, "-o", out)
        assert not list(tmp_path.iterdir())
        return

    findings = json.loads(command(*arguments, "-o", out, "--json").stdout)["findings"]
    warnings = [(outcome.warning, "warning")] if outcome.warning else []
    assert [(each["code"], each["severity"]) for each in findings] == warnings
    if outcome.as_if_healthy:
        assert_same_tensors(out, healthy / (faulty.name if writer == "recover" else writer))
    assert codes(ckpt.validate(out)) == {outcome.remains} - {None}


def test_diff(case, command):
    faulty, expected = case
    outcome, arguments = expected["diff"], ("diff", faulty.with_name("before"), faulty)
    if isinstance(outcome, Refused):
        assert_refused(outcome, command, *arguments)
        return
    result = json.loads(command(*arguments, "--json").stdout)
    fields = ("added", "removed", "reshaped", "retyped", "changed", "config")
    assert {field for field in fields if result[field]} == outcome.fields
    assert command(*arguments).stdout
