import pytest

from maxent_lightning.config.data import PromptConfig, SourceConfig
from maxent_lightning.data import load_prompts


@pytest.fixture
def load(tokenizer):
    """The prompts of a source, without a template unless the test gives a prompt config."""

    def load(source, prompt=PromptConfig(template="no"), **settings):  # noqa: B008
        return list(load_prompts(SourceConfig(source, **settings), prompt, tokenizer))

    return load


@pytest.fixture
def rows():
    """So many rows, whose answers count from 0."""
    return lambda count, name="q": [{"problem": f"{name}{index}", "answer": index} for index in range(count)]
