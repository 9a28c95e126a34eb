import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt_trainer.data import order, rows
from fixtures import tiny, training
from tests.helpers import refused

PAIRS = [('你好; "a", b', "两行\nof text"), ("2 + 2", "4"), ("[red]x", "{{ y }}")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(header, delimiter=",", end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *PAIRS])
    return text.getvalue().replace("\n", end)


def chat(prompt, response):
    return f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n«{response}<|end|>»\n"


FILES = {
    "clean.jsonl": jsonl(ROWS),
    "windows.JSONL": "\ufeff\r\n" + jsonl(ROWS).replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": jsonl(ROWS),
    "numbers.jsonl": jsonl(ROWS).replace('"4"', "4"),
    "alpaca.json": json.dumps(
        [{"instruction": p, "input": "", "output": r, "text": "x"} for p, r in PAIRS]
    ),
    "messages.jsonl": jsonl(
        {"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": r}]}
        for p, r in PAIRS
    ),
    "sharegpt.json": json.dumps(
        [
            {"id": 1, "conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": r}]}
            for p, r in PAIRS
        ]
    ),
    "clean.csv": table(["prompt", "response"]),
    "excel.csv": "\ufeffsep=;\r\n" + table([" Question", "ANSWER "], ";", "\r\n") + ";\r\n\r\n",
    "typed.csv": 'prompt, response\n"你好; ""a"", b", "两行\nof text"\n2 + 2, 4\n[red]x, {{ y }}',
    "titled.csv": "Questions, and answers\nExported today;;\n\n"
    + table(["prompt", "response"], ";"),
    "packed.jsonl.gz": gzip.compress(jsonl(ROWS).encode(), mtime=0),
    "packed.csv.GZ": gzip.compress(table(["prompt", "response"]).encode(), mtime=0),
    "tabs.tsv": table(["input", "output"], "\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name, read, monkeypatch):
    monkeypatch.setattr(rows, "_CHUNK_CHARACTERS", 7)
    assert read(name, FILES[name]) == [chat(*pair) for pair in PAIRS]


def test_parquet_and_columns_under_any_name(read, tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([{"问": p, "Reply": r, "id": 0} for p, r in PAIRS]),
        tmp_path / "a.parquet",
    )
    with refused("data-invalid", "columns: "):
        read("a.parquet", None)
    notes = []
    assert read("a.parquet", None, notes, columns={"prompt": "问", "response": "Reply"}) == [
        chat(*p) for p in PAIRS
    ]
    assert "ignoring id" in notes[0]


def test_every_answer_is_a_target_and_nothing_else(read):
    row = {
        "system": "be brief",
        "history": [["same", "same"]],
        "instruction": "add",
        "input": "1, 2",
        "output": "3",
    }
    assert read("a.jsonl", jsonl([row])) == [
        "<|start|>system\nbe brief<|end|>\n" + chat("same", "same") + chat("add\n1, 2", "3")
    ]


def test_a_template_that_rewrites_earlier_turns_and_has_no_end_token(read):
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if loop.last %}(now){% endif %} {{ m.content | "
        "trim }}\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    turns = [
        {"role": role, "content": f" {n} "} for n, role in enumerate(["user", "assistant"] * 2)
    ]
    assert read(
        "a.jsonl", jsonl([{"messages": turns}]), tokenizer=tiny.tokenizer(chat_template=template)
    ) == [
        "[user](now) 0\n[assistant]«(now) 1<|end|>»",
        "[user] 0\n[assistant] 1\n[user](now) 2\n[assistant]«(now) 3<|end|>»",
    ]


def test_plain_text_and_a_model_without_a_template(read):
    bare = tiny.tokenizer(chat_template=None)
    assert read(
        "a.jsonl", jsonl([{"text": "abc"}, {"prompt": "q", "completion": "a"}]), tokenizer=bare
    ) == ["a«bc<|end|>»", "q\n«a<|end|>»"]


@pytest.mark.parametrize(
    ("too_long", "kept", "says"), [("cut", 2, "(cut), 2 left"), ("drop", 1, "(dropped), 1 left")]
)
def test_long_and_idle_samples_are_counted(too_long, kept, says, read):
    records = [
        {"prompt": p, "response": r}
        for p, r in (("a", "b"), ("a", "b" * 50), ("a" * 50, "b"), ("a", " "))
    ]
    notes = []
    assert len(read("a.jsonl", jsonl(records), notes, max_length=30, too_long=too_long)) == kept
    assert f"4 samples: 2 longer than 30 tokens {says}" in notes[-1]


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.jsonl", jsonl(ROWS) + "\n{'prompt': 1}\n", "a.jsonl, line 5: it is not valid JSON"),
        (
            "a.jsonl",
            jsonl([*ROWS, {"prompt": "x", "response": None}]),
            "line 4: response is missing",
        ),
        (
            "a.jsonl",
            jsonl([{"messages": [{"role": "narrator", "content": "x"}]}]),
            "line 1: message 1 has the role",
        ),
        (
            "a.jsonl",
            jsonl([{"prompt": "x", "output": "y", "answer": "z"}]),
            "output and answer could each be",
        ),
        ("a.json", json.dumps([ROWS[0], 3], indent=1), "line 6: it is not an object"),
        ("a.json", json.dumps(ROWS)[:-1], "ends before"),
        ("a.csv", table(["prompt", "response"]) + "a,b,c\n", "line 6: it has 3 cells"),
        ("a.csv", 'prompt,response\na,"b\nc,d\n', "line 2: its quotes"),
        ("a.csv", table(["prompt", "response"]).encode("gbk"), "not UTF-8"),
        ("a.xlsx", b"PK\x03\x04", "not a .jsonl"),
        ("a.jsonl.gz", FILES["packed.jsonl.gz"][:-9], "cannot be read as UTF-8 text in gzip"),
        ("a.csv", "Title\n" + table(["ticket", "reply"]), "remove any title"),
    ],
    ids=range(12),
)
def test_a_bad_row_is_named(name, content, says, read):
    with refused("data-invalid", says):
        read(name, content)


def test_memory_does_not_grow_with_the_data(read, tmp_path):
    tokenizer, peaks = tiny.tokenizer(), []
    for count in (3_000, 12_000):
        (tmp_path / "a.json").write_text(
            json.dumps([{"text": "x" * 30, "padding": "y" * 900}] * count)
        )
        tracemalloc.start()
        read("a.json", None, tokenizer=tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.hub
def test_smollm2s_own_template(read, download):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        download("HuggingFaceTB/SmolLM2-135M-Instruct")
    )
    (text,) = read("a.jsonl", jsonl(training.rows(1)), tokenizer=tokenizer)
    assert text.endswith(f"<|im_start|>assistant\n«{training.rows(1)[0]['response']}<|im_end|>»\n")
    assert text.count("«") == 1


@given(samples=st.integers(1, 700), seed=st.integers(0, 99), epoch=st.integers(0, 10**9))
def test_each_epoch_is_a_permutation(samples, seed, epoch):
    drawn = [order.sample_at(epoch * samples + n, samples, seed) for n in range(samples)]
    assert sorted(drawn) == list(range(samples))


def test_the_order_is_a_stored_format():
    assert [order.sample_at(n, 5, 42) for n in range(10)] == [4, 1, 3, 0, 2, 0, 1, 2, 4, 3]
    assert order.sample_at(10**12, 10**9 + 7, 0) == 260319175
