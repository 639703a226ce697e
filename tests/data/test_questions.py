import pytest

from maxent_lightning import PromptConfig, SourceConfig, UsageError
from maxent_lightning.data import load_prompts

ROWS = [{"text": "Add {{ 1 }} to it.", "test_list": ["assert f(1) == 2", "assert f(2) == 3"]}]


def load(template, tokenizer):
    return load_prompts(SourceConfig(ROWS, question_template=template), PromptConfig(template="no"), tokenizer)


def test_a_question_is_built_from_columns_whose_text_stays_text(tokenizer):
    (prompt,) = load("{{ question }}\n{{ test_list[0] }}", tokenizer)
    assert prompt.content == tokenizer.decode(prompt.token_ids) == "Add {{ 1 }} to it.\nassert f(1) == 2"


@pytest.mark.parametrize(("template", "message"), [("{{ tests }}", "row 1.*'tests' is undefined"), ("{{", "not valid")])
def test_a_bad_template_is_named(tokenizer, template, message):
    with pytest.raises(UsageError, match=message):
        load(template, tokenizer)
