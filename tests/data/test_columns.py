import json

import pytest

from maxent_lightning.config.data import PromptConfig
from maxent_lightning.errors import UsageError

CHAT = [{"role": "user", "content": "q"}]
ROOMY = PromptConfig(max_length=100_000)


@pytest.mark.parametrize(
    ("row", "settings", "content", "columns"),
    [
        ({"Question": "q", "Answer": "1", "id": 7}, {}, "q", {"Answer": "1", "answer": "1", "id": 7}),
        ({"problem": "q", "solution": "long", "answer": "1"}, {}, "q", {"solution": "long", "answer": "1"}),
        ({"prompt": CHAT, "solution": "1"}, {}, CHAT, {"solution": "1", "answer": "1"}),
        ({"question": "raw", "prompt": CHAT}, {}, CHAT, {"question": "raw"}),
        ({"question": "raw", "prompt": CHAT}, {"prompt_column": "question"}, "raw", {"prompt": CHAT}),
        ({"text": "q"}, {}, "q", {}),
        ({"problem": "q", "a": "1", "answer": "2"}, {"answer_column": "a"}, "q", {"a": "1", "answer": "1"}),
        ({"x": {"q": "q"}}, {"prompt_column": "x.q"}, "q", {"x": {"q": "q"}}),
        ({"problem": "q", "a.b": "1"}, {"answer_column": "a.b"}, "q", {"a.b": "1", "answer": "1"}),
        ({"problem": "q", "answer": "1", "a": 2, "b": 3}, {"columns": ["b"]}, "q", {"b": 3, "answer": "1"}),
    ],
)
def test_the_prompt_and_the_gold_are_found(load, row, settings, content, columns):
    [prompt] = load([row], **settings)
    assert (prompt.content, prompt.columns) == (content, columns)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"a": "q", "b": {"c": 1}}, {}, "set prompt_column .* Its columns are: 'a', 'b', 'b.c'"),
        ({"prompt": "q", "question": "q"}, {}, "set prompt_column to choose 'prompt' or 'question'"),
        ({"problem": "q", "Answer": 1, "ANSWER": 2}, {}, "set answer_column to choose 'Answer' or 'ANSWER'"),
        (
            {"problem": "q"},
            {"answer_column": "gold"},
            r"no column 'gold' \(answer_column\). Its columns are: 'problem'",
        ),
        ({"problem": "q"}, {"columns": ["level"]}, r"no column 'level' \(columns\)"),
        ({"problem": "q"}, {"answer_column": "problem"}, "the same column"),
        ({"problem": [{"from": "human", "value": "q"}]}, {}, "row 1, because the prompt is neither text nor"),
        ({"problem": [{"role": "assistant", "content": "a"}]}, {}, "row 1, because the prompt is empty"),
    ],
)
def test_mistakes_are_named(load, row, settings, message):
    with pytest.raises(UsageError, match=message):
        load([row], **settings)


def test_a_column_that_some_rows_lack_is_none_in_those(load):
    assert [prompt.columns for prompt in load([{"problem": "a"}, {"problem": "b", "x": 1}])] == [{"x": None}, {"x": 1}]


def test_bad_rows_can_be_skipped(load, rows, caplog):
    prompts = load([*rows(2), *[{"problem": " ", "answer": 1}] * 7], skip_bad_rows=True)
    assert len(prompts) == 2
    assert "left out 7 rows (3, 4, 5, 6, 7, ...), because the prompt is empty" in caplog.text


def test_the_model_never_sees_the_reply_that_ends_a_chat(load, tokenizer, caplog):
    [prompt] = load([{"messages": [*CHAT, {"role": "assistant", "content": "secret"}]}], PromptConfig())
    assert prompt.content == CHAT
    assert "secret" not in tokenizer.decode(prompt.token_ids)
    assert "removed the reply from row 1" in caplog.text


@pytest.mark.parametrize(
    ("name", "prompt_column", "gold"),
    [
        ("gsm8k_train.jsonl", "question", lambda row: row["answer"]),
        ("shape_open_r1.jsonl", "problem", lambda row: row["answer"]),
        ("shape_trl_chat.jsonl", "prompt", lambda row: row["solution"]),
        ("shape_verl.jsonl", "prompt", lambda row: row["reward_model"]["ground_truth"]),
        ("shape_verl.parquet", "prompt", lambda row: row["reward_model"]["ground_truth"]),
        ("aime24.jsonl", "problem", lambda row: row["answer"]),
        ("amc.jsonl", "problem", lambda row: row["answer"]),
        ("minerva.jsonl", "problem", lambda row: row["answer"]),
        ("minerva_solution_only_sample.jsonl", "problem", lambda row: row["solution"]),
        ("olympiad_bench_full_columns_sample.jsonl", "question", lambda row: row["final_answer"]),
        ("math_train.jsonl", "prompt", lambda row: row["answer"]),
        ("mbpp.jsonl", "text", lambda row: None),
        ("humaneval.jsonl", "prompt", lambda row: None),
        ("apps_sample.jsonl", "question", lambda row: None),
    ],
)
def test_public_data_loads_with_no_column_named(load, public_data, name, prompt_column, gold):
    with (public_data / name).with_suffix(".jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file][:20]
    prompts = load(public_data / name, ROOMY, limit=20)
    assert [(prompt.content, prompt.columns.get("answer")) for prompt in prompts] == [
        (row[prompt_column], gold(row)) for row in rows
    ]
