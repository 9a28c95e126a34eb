import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from click.shell_completion import ShellComplete
from packaging.version import Version

from ckpt.checks.catalog import CODES
from ckpt.cli.main import cli
from fixtures import self_wrapping as towers
from fixtures import sharded, stand_in_hub, tiny, training, vision

ROOT = Path(__file__).parents[1]
WITH_THEIR_OWN_TEST = ("second-stage.md", "training-images.md")


def test_the_generated_pages_are_up_to_date():
    for path, text in runpy.run_path(ROOT / "docs/generate.py")["pages"]().items():
        assert path.read_text(encoding="utf-8") == text


def test_the_catalog_has_exactly_the_codes_that_the_source_gives():
    files = [*ROOT.glob("ckpt/**/*.py"), *ROOT.glob("trainer/**/*.py")]
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    assert set(
        re.findall(r'(?:CkptError|finding|blamed_on|refuse)\(\s*"([a-z-]+)"', source)
    ) == set(CODES)


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8"))
        for target, anchor in links:
            text = (page.parent / (target or page.name)).read_text(encoding="utf-8")
            titles = re.findall(r"^#+ (.*)", text.lower(), re.M)
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            assert anchor in ["", *anchors], f"{page.name} links to {target}#{anchor}"


def examples():
    """Each block of the README and the guides."""
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        blocks = re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
        for language, text in blocks if page.name not in WITH_THEIR_OWN_TEST else ():
            yield pytest.param(language, text, id=page.stem)


@pytest.fixture(scope="module")
def users_folder(tmp_path_factory):
    """With all that the examples name."""
    folder = tmp_path_factory.mktemp("user")
    base = tiny.save_base(folder / "models/llama")
    for seed, name in enumerate(["runs/my-lora", "stage1", "stage2"], 1):
        tiny.save_adapter(folder / name, base, seed)
    sharded.synthetic(folder / "runs/zero3", tiny.read_tensors(base), ranks=2, stage=3, adam=True)
    shutil.copy(base / "config.json", folder / "runs/zero3")
    sharded.save_as_lightning(folder / "lightning/last.ckpt", sharded.trained_once(base))
    tiny.train_run(folder / "their-run", base, 4)
    data = training.write_jsonl(folder / "train.jsonl", training.rows())
    config = {"model_name_or_path": str(base), "train_file": data.name, "output_dir": "runs/stage1"}
    (folder / "sft.yaml").write_text(yaml.safe_dump(config | {"lora": {}, "use_cpu": True}))
    return folder


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize(("language", "text"), list(examples()))
def test_the_examples_run(language, text, users_folder, tmp_path, monkeypatch, command, serve):
    monkeypatch.chdir(shutil.copytree(users_folder, tmp_path / "user"))
    if "org/name" in text:
        serve(users_folder / "models/llama")
        text = text.replace("org/name", stand_in_hub.REPO)
    if language == "python":
        arguments = transformers.TrainingArguments("out", max_steps=1, report_to=[], use_cpu=True)
        rows = [{"input_ids": [1, 2], "labels": [1, 2]}]
        model = tiny.load(Path("models/llama"))
        exec(text, {"trainer": transformers.Trainer(model, arguments, train_dataset=rows)})
        assert any(Path().glob("**/ckpt.json"))
        return
    if "zero_stage" in text:
        pytest.importorskip("deepspeed")
    for program, *arguments in (shlex.split(line, comments=True) for line in text.splitlines()):
        if program == "make":
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
        else:
            assert program == "ckpt"
            command(*arguments)


@pytest.mark.parametrize("name", cli.commands)
def test_every_help_has_examples_that_parse(name, command):
    shown = re.findall(rf"^ +ckpt {name}\b(.*)", command(name, "--help").stdout, re.M)
    assert shown
    for line in shown:
        cli.commands[name].make_context(name, shlex.split(line))


def test_completion():
    complete = ShellComplete(cli, {}, "ckpt", "_CKPT_COMPLETE").get_completions
    assert [each.value for each in complete([], "con")] == ["consolidate", "convert"]
    assert [each.value for each in complete(["train", "sft.yaml"], "zero")] == ["zero_stage="]


def test_the_oldest_versions_that_are_tested_are_those_that_are_declared():
    declared = dict(re.findall(r'"([a-z-]+)>=([0-9.]+)"', (ROOT / "pyproject.toml").read_text()))
    tested = dict(re.findall(r"(.+)==(.+)", (ROOT / "constraints-oldest.txt").read_text()))
    assert {name: Version(declared[name]) for name in tested} == {
        n: Version(v) for n, v in tested.items()
    }


def test_the_commands_of_the_second_stage_guide(tmp_path, monkeypatch, command):
    towers.train_stage(towers.save_base(tmp_path / "origin"), tmp_path / "stage1")
    live = towers.train_stage(tmp_path / "stage1", tmp_path / "stage2")
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs/second-stage.md").read_text()
    first, *others = re.findall(r"^ckpt (.*)", guide.partition("a whole model\n")[2], re.M)
    assert "key-double-wrap" in command(*shlex.split(first), status=1).stdout
    for line in others:
        command(*shlex.split(line))
    recovered, _ = towers.load(tmp_path / "stage2-merged")
    torch.testing.assert_close(towers.logits(recovered), towers.logits(live), atol=1e-4, rtol=1e-4)
    assert not any(towers.load(tmp_path / "both-stages")[1].values())


def test_the_commands_of_the_guide_to_images(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/training-images.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.S))
    vision.save_base(Path("models/vision"), "internvl")
    Path("data/photos").mkdir(parents=True)
    vision.picture(0).save("data/photos/heron.jpg")
    Path("data/data.jsonl").write_text(blocks["json"])
    Path("vision.yaml").write_text(blocks["yaml"])
    for line in blocks["sh"].splitlines():
        command(*shlex.split(line)[1:])
    assert len(tiny.read_json(Path("merged/ckpt.json"))["lineage"]["adapters"]) == 2
