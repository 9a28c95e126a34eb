"""From rows with images to tokens and pictures."""

import base64
import io
import itertools
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import ckpt_trainer
from ckpt_trainer.data import pictures
from ckpt_trainer.data.pieces import TARGET
from ckpt_trainer.data.selection import Selection
from ckpt_trainer.data.store import Preparation
from ckpt_trainer.setup import tokens
from fixtures import tiny, training, vision
from tests.helpers import refused

START, IMAGE, END = 259, 260, 261


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


A, B = (encoded(vision.picture(n, size)) for n, size in enumerate([(16, 16), (32, 16)]))


def chat(question, answer="Yes."):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def text(words):
    return {"type": "text", "text": words}


USUAL = {"messages": chat("<image>or<image>?"), "images": ["a.png", "in/b.png"]}
SPELLINGS = {
    "typed": USUAL
    | {"messages": chat([{"type": "image"}, text("or"), {"type": "image"}, text("?")])},
    "inline": {
        "messages": chat(
            [
                {"type": "image", "image": "a.png"},
                text("or"),
                {
                    "type": "image_url",
                    "image_url": {"url": f"data:image/png;base64,{base64.b64encode(B).decode()}"},
                },
                text("?"),
            ]
        )
    },
    "llava": {
        "conversations": [
            {"from": "human", "value": "<image>or<image>?"},
            {"from": "gpt", "value": "Yes."},
        ],
        "image": ["a.png", "in\\b.png"],
    },
    "columns": {"query": "<image>or<image>?", "response": "Yes.", "Images": USUAL["images"]},
    "as-in-a-table": {key: json.dumps(value) for key, value in USUAL.items()},
}


@pytest.fixture
def prepare(vision_base, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "a.png").write_bytes(A)
    (tmp_path / "in/b.png").write_bytes(B)
    numbers = itertools.count()

    def run(*rows, family="qwen2_vl", name="data.jsonl", warnings=None, **settings):
        base, file = vision_base(family), tmp_path / name
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), file)
        else:
            training.write_jsonl(file, rows)
        config = ckpt_trainer.TrainConfig(
            model_name_or_path=str(base), train_file=(str(file),), output_dir="o", **settings
        )
        model = tiny.read_json(base / "config.json")
        task = tokens.task_for(config, [base], model)
        rules, _ = tokens.rules_for(config, None, [base], task, model, {}, False)
        preparation = Preparation(rules, [].append, ([] if warnings is None else warnings).append)
        return preparation.prepare(Selection(config), tmp_path / f"tokenized/{next(numbers)}")

    return run


def test_every_spelling_gives_the_same_samples(prepare, tmp_path):
    expected = prepare(USUAL)
    assert [each.size for each in expected.images.load(0)] == [(16, 16), (32, 16)]
    found = {name: prepare(row) for name, row in SPELLINGS.items()}
    held = [{"bytes": A, "path": "gone.png"}, {"bytes": B, "path": None}]
    found["parquet"] = prepare(USUAL | {"images": held}, name="data.parquet")
    elsewhere = USUAL | {"images": ["../a.png", "b.png"]}
    found["image_folder"] = prepare(elsewhere, image_folder=str(tmp_path / "in"))
    renamed = {"messages": USUAL["messages"], "pics": USUAL["images"]}
    found["renamed"] = prepare(renamed, columns={"images": "pics"})
    for name, data in found.items():
        assert data.identity == expected.identity, name
        assert list(map(encoded, data.images.load(0))) == [A, B], name


def test_llavas_line_break_is_not_doubled_and_an_unplaced_image_goes_first(prepare):
    warnings, row = [], {"messages": chat("<image>Is it?"), "image": "a.png"}
    identities = {
        prepare(row | {"messages": chat(question)}, family="llava", warnings=warnings).identity
        for question in ("<image>Is it?", "<image>\nIs it?", "Is it?")
    }
    assert len(identities) == len(warnings) == 1 and "before the first question" in warnings[0]


def test_text_rows_before_and_after_have_no_images(prepare):
    plain = {"messages": chat("Well?", "Write <image> there.")}
    images = prepare(plain, plain, USUAL, plain).images
    assert [len(images.load(number)) for number in range(4)] == [0, 0, 2, 0]


@pytest.mark.parametrize(
    "row", [USUAL, {"text": "See <image> and <image>.", "images": USUAL["images"]}]
)
def test_image_tokens_are_never_targets(row, prepare):
    marked = prepare(row, train_on="all").tokens(0)[1:]
    is_image = np.isin(marked & (TARGET - 1), [START, IMAGE, END])
    assert is_image.sum() >= 12 and not (marked[is_image] >= TARGET).any()
    assert (marked[~is_image][:-1] >= TARGET).all()


def test_a_cut_takes_a_whole_image_away(prepare):
    row = USUAL | {"messages": chat("<image>?") + chat("<image>?")}
    ids = prepare(row).tokens(0).tolist()
    second = ids.index(START, ids.index(END))
    for length in (second, second + 1, second + 9):
        data = prepare(row, max_length=length)
        assert (data.tokens(0).tolist(), len(data.images.load(0))) == (ids[:second], 1)
    assert len(prepare(row, max_length=second + 10).images.load(0)) == 2


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"images": ["a.png", "c.png"]}, "c.png does not exist"),
        ({"images": ["a.png", "data.jsonl"]}, "data.jsonl does not open"),
        ({"images": ["a.png", "half.png"]}, "half.png does not open .*truncated"),
        ({"images": ["a.png", "thin.png"]}, "rejects 16 x 16, 900 x 2 pixels"),
        ({"images": ["a.png", "https://example.invalid/b.png"]}, "is an address"),
        ({"images": ["a.png", 7]}, "not a path"),
        ({"images": ["a.png"]}, "1 image, and its prompts have <image> 2 times"),
        ({"images": None}, "0 images"),
        ({"videos": ["v.mp4"]}, "it has video"),
        ({"messages": chat([{"type": "input_audio"}]), "images": []}, "audio content"),
        ({"messages": chat("?", [{"type": "image"}]), "images": []}, "image content"),
        ({"messages": chat("<|image_pad|>"), "images": []}, "keeps for images"),
        ({"messages": chat("<image><image>", "<|image_pad|>")}, "an answer holds"),
        ({"messages": chat("<image><image><|image_pad|>")}, "3 times for 2 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named(changes, problem, prepare, tmp_path):
    (tmp_path / "half.png").write_bytes(B[: len(B) // 2])
    vision.picture(0, (900, 2)).save(tmp_path / "thin.png")
    with refused("data-invalid", f"line 2: .*{problem}"):
        prepare(USUAL, USUAL | changes)


def test_a_template_that_drops_images_is_refused(prepare):
    template = vision.template("").replace("{{ part.text }}", "{{ part.text[:9] }}")
    template = template.replace("{{ m.content }}", "{{ m.content[:9] }}")
    with refused("data-invalid", "0 times for 2 images"):
        prepare(USUAL, chat_template=template)


def test_a_template_for_text_alone_gets_the_models_token(prepare):
    ids = prepare(USUAL, chat_template=tiny.CHAT_TEMPLATE.replace("m.content", "'' + m.content"))
    assert ids.tokens(0).tolist().count(IMAGE) == 4 + 8


def test_a_model_for_text_refuses_images(read):
    with refused("data-invalid", "line 1: it has images"):
        read("data.jsonl", [USUAL])


def test_a_picture_is_what_a_viewer_shows():
    def shown(image, kind="PNG", **options):
        return np.asarray(pictures.decode(encoded(image, kind, **options), "it")).tolist()

    upright, turned = vision.picture(0, (3, 2)), Image.Exif()
    turned[0x0112] = 6
    assert shown(upright.rotate(90, expand=True), exif=turned) == shown(upright)
    assert shown(Image.new("L", (1, 1), 7)) == [[[7, 7, 7]]]
    assert shown(Image.new("I;16", (1, 1), 0x4040)) == [[[64, 64, 64]]]
    assert shown(Image.new("RGBA", (1, 1), (0, 0, 0, 51))) == [[[204, 204, 204]]]
    for mode in ("P", "L"):
        assert shown(Image.new(mode, (1, 1), 0), transparency=0) == [[[255, 255, 255]]]
    assert shown(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF") == [[[0, 255, 255]]]
