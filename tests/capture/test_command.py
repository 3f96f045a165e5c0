"""`outrider capture`, and the files that it reads."""

import json
import signal

import pytest

from outrider.deploy.cli.capture.command import run_capture
from outrider.deploy.cli.flags import parse_flags
from outrider.deploy.cli.prompt_file import read_prompts
from outrider.engine import StartupError
from outrider.engine.local import LocalEngine
from tests.support.captures import assert_states, read_records
from tests.support.checkpoints import EOS, tokenizer

CHAT = [{"role": "user", "content": "é\u2028 one"}, {"role": "assistant", "content": "two"}]
SHARED = {"id": 3, "conversations": [{"from": "human", "value": "é\u2028 one"}, {"from": "gpt", "value": "two"}]}
PARTS = {"messages": [CHAT[0], {"role": "assistant", "content": [{"type": "text", "text": "two"}], "name": None}]}
RECORDS = [{"messages": CHAT}, SHARED, PARTS, CHAT, {"prompt": "three"}, "three"]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def capture(tiny, tmp_path):
    def run(records, flags=""):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
        flags += " --dtype float32 --max-tokens 5 --max-num-seqs 2 --gpu-memory-utilization 0.5"
        flags += f" --output-directory {tmp_path}/out --save-hidden-states-config.eagle3_layers_to_capture [0]"
        return run_capture(parse_flags(["capture", tiny, f"{tmp_path}/in.jsonl", *flags.split()]))

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run
    for pair in handlers.items():
        signal.signal(*pair)


def texts_in(folder):
    """Each record's text, with what is to be learnt in capitals."""
    decode = tokenizer().decode
    return sorted(
        "".join(decode(token).upper() if is_learnt else decode(token) for token, is_learnt in zip(*pair, strict=True))
        for *pair, _ in read_records(folder / "out")
    )


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(LINES).encode(),
        ("\r\n\r\n".join(LINES) + "\r\n \r\n").encode("utf-8-sig"),
        "\r\n".join(LINES).encode("utf-16"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        json.dumps(RECORDS).encode(),
        json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    ],
    ids=["lines", "windows", "utf-16", "joined files", "array", "indented array", "indented records"],
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    assert [item.content for item in read_prompts(f"{tmp_path}/in")] == [CHAT] * 4 + ["three"] * 2


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    (tmp_path / "in.txt").write_bytes('{one\r\n\r\n"two"\r\n'.encode("utf-8-sig"))
    assert read_prompts(f"{tmp_path}/in.txt") == [(1, "{one"), (3, '"two"')]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'"a"\n\n{"prompt": "b"\n"c"', "line 3: the record is not valid JSON"),
        (b'[\n"a",\n{"question": "b"}\n]', "line 3: the record has none of the keys messages"),
        (b'[\n"a"\n"b"]', "line 3: the array lacks a comma"),
        (b'["a",\n', "line 2: the record is not valid JSON"),
        (b'"a"\r\nWhy?', r"line 2: .* name the file \*\.txt"),
        (b'"a"\n"caf\xe9"', "line 2: it is not UTF-8"),
        (b'"a"\n"\\ud83d"', "line 2: the prompt holds half of a surrogate pair"),
        (b'[{"role": "user", "content": "a", "name": "\\ud83d"}]', "message 1 holds half of a surrogate pair"),
        (b'{"messages": []}', "line 1: the record is empty"),
        (b"7", "line 1: a record is a prompt's text"),
        (b'[{"from": "alien", "value": "a"}]', "message 1 has the role 'alien'"),
        (b'[{"role": "user", "content": [{"type": "image_url"}]}]', "the content of message 1 is not text"),
        (b"[" * 100_000, "line 1: the record nests too deeply"),
        (b"\n[]\n", "holds no prompt"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_its_line(tmp_path, data, message):
    (tmp_path / "in").write_bytes(data)
    with pytest.raises(StartupError, match=message):
        read_prompts(f"{tmp_path}/in")


def test_given_answers_are_learnt_as_written(capture, tiny, tmp_path):
    turns = ["one", "a", "a two", "one three"]
    messages = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(turns)]
    assert capture([{"conversations": messages, "system": "a"}]) == 0
    assert texts_in(tmp_path) == ["system: a\nuser: one\nassistant: A\nuser: a two\nassistant: ONE THREE\n"]
    [(token_ids, _, states)] = read_records(tmp_path / "out")
    assert_states(states, tiny, token_ids, [0, -2])


def test_a_users_control_token_is_text_and_shifts_no_answer(capture, tmp_path):
    turns = ["<eos>a<eos>", "one<eos>", "<eos>", "two"]
    assert capture([[{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(turns)]]) == 0
    assert texts_in(tmp_path) == ["user: <eos>a<eos>\nassistant: ONE<EOS>\nuser: <eos>\nassistant: TWO\n"]
    [(token_ids, _, _)] = read_records(tmp_path / "out")
    assert token_ids.count(EOS) == 1


@pytest.mark.parametrize(
    ("record", "flags", "prompt"),
    [("one", "", "user: one\n>"), ("one", "--raw-prompts", "one"), (CHAT, "--regenerate", "user: é\u2028 one\n>")],
)
def test_the_model_answers_what_has_no_answer(capture, tiny, tmp_path, record, flags, prompt):
    assert capture([record], f"{flags} --temperature 0") == 0
    [(token_ids, mask, _)] = read_records(tmp_path / "out")
    assert tokenizer().decode(token_ids[:-4]) == prompt and mask == [False] * (len(mask) - 4) + [True] * 4


def test_an_interrupted_run_goes_on_to_the_same_records(capture, tmp_path, monkeypatch, capsys):
    prompts, advance, outputs = [f"prompt {number % 9}" for number in range(12)], LocalEngine.advance, []
    assert capture(prompts) == 0
    whole = texts_in(tmp_path)
    assert len(set(whole)) == 12
    (tmp_path / "out").rename(tmp_path / "whole")

    def interrupted(self):
        outputs.extend(new := advance(self))
        if len(outputs) > 22:
            signal.raise_signal(signal.SIGINT)
        return new

    with monkeypatch.context() as patch:
        patch.setattr(LocalEngine, "advance", interrupted)
        assert capture(prompts) == 130
    assert 0 < (num_saved := len(texts_in(tmp_path))) < 12
    assert capture(prompts[::-1]) == 0 and texts_in(tmp_path) == whole
    assert f"holds 12 of the file's 12 records; {12 - num_saved} are new" in capsys.readouterr().out


def test_a_prompt_that_is_too_long_is_named_and_the_others_are_saved(capture, tmp_path, capsys):
    assert capture(["one", "x" * 500, "two"]) == 1
    assert "line 2 is skipped: prompt is too long: 5" in capsys.readouterr().err and len(texts_in(tmp_path)) == 2
