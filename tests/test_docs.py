import re
import runpy
import shlex
from pathlib import Path

import torch

from ckpt.checks.catalog import CODES
from fixtures import self_wrapping as towers

ROOT = Path(__file__).parents[1]


def test_the_generated_pages_are_up_to_date():
    for path, text in runpy.run_path(ROOT / "docs/generate.py")["pages"]().items():
        assert path.read_text(encoding="utf-8") == text


def test_the_catalog_has_exactly_the_codes_that_the_source_gives():
    files = [*ROOT.glob("ckpt/**/*.py"), *ROOT.glob("trainer/**/*.py")]
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    assert set(re.findall(r'(?:CkptError|finding|blamed_on)\(\s*"([a-z-]+)"', source)) == set(CODES)


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_commands_of_the_second_stage_guide(tmp_path, monkeypatch, command):
    towers.train_stage(towers.save_base(tmp_path / "origin"), tmp_path / "stage1")
    live = towers.train_stage(tmp_path / "stage1", tmp_path / "stage2")
    monkeypatch.chdir(tmp_path)
    first, *others = re.findall(r"^ckpt (.*)", (ROOT / "docs/second-stage.md").read_text(), re.M)
    assert "key-double-wrap" in command(*shlex.split(first), status=1).stdout
    for line in others:
        command(*shlex.split(line))
    recovered, _ = towers.load(tmp_path / "stage2-merged")
    torch.testing.assert_close(towers.logits(recovered), towers.logits(live), atol=1e-4, rtol=1e-4)
    assert not any(towers.load(tmp_path / "both-stages")[1].values())
