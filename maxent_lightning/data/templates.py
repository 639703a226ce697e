"""Writing a question out as the tokens that the model reads."""

import re
from bisect import bisect_left
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from maxent_lightning.config.data import PromptConfig
from maxent_lightning.data.notices import warn
from maxent_lightning.errors import UsageError, require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Content = str | list[dict[str, Any]]


def _qwen(system: str) -> tuple[str, str]:
    return f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"


# The text before and after the question. `qwen_math` and `r1` are as published with Dr. GRPO (Liu et al. 2025), after
# Qwen2.5-Math and DeepSeek-R1; `qwen_boxed` is that of xDr.GRPO.
_FIXED_TEMPLATES = {
    "no": ("", ""),
    "qwen_math": _qwen(r"Please reason step by step, and put your final answer within \boxed{}."),
    "qwen_boxed": _qwen(r"Return only the final answer inside \boxed{}. Do not explain."),
    "r1": (
        "A conversation between User and Assistant. The User asks a question, and the Assistant solves it. The "
        "Assistant first thinks about the reasoning process in the mind and then provides the User with the answer. "
        "The reasoning process is enclosed within <think> </think> and answer is enclosed within <answer> </answer> "
        "tags, respectively, i.e., <think> reasoning process here </think> <answer> answer here </answer>.\nUser: ",
        "\nAssistant: <think>",
    ),
}


def _end_of_turn(tokenizer: "PreTrainedTokenizerBase", chat_template: str | None = None) -> int | None:
    """The marker token with which a chat template, by default the tokenizer's, closes the assistant's turn."""
    if not (chat_template or tokenizer.chat_template):
        return None
    reply = "0123456789"
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}]
    rendered = str(tokenizer.apply_chat_template(chat, chat_template=chat_template, tokenize=False))
    return _leading_marker(tokenizer, rendered.partition(reply)[2])


def _leading_marker(tokenizer: "PreTrainedTokenizerBase", text: str) -> int | None:
    first = tokenizer.encode(text.lstrip(), add_special_tokens=False)[:1]
    return next((token for token in first if token in tokenizer.added_tokens_decoder), None)


class PromptFormat:
    """A prompt config bound to a tokenizer."""

    def __init__(self, config: PromptConfig, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.config = config
        self.tokenizer = tokenizer
        can_chat = bool(config.chat_template or tokenizer.chat_template)
        self.template = ("chat" if can_chat else "no") if config.template == "auto" else str(config.template)
        require(
            can_chat or self.template != "chat",
            "data.prompt.template is chat, but the tokenizer has no chat template. Give data.prompt.chat_template.",
        )
        if self.template != "chat" and (config.system_prompt, config.chat_template) != (None, None):
            warn(f"data.prompt.system_prompt and chat_template have no effect under the template `{self.template}`.")
        self.stop = ("</answer>",) if self.template == "r1" else ()
        self.prefill = self._opening_of_turn() + config.prefill
        self.end_ids = self._end_ids()
        self._start_ids = [] if self.template == "chat" else self._ids_added_at_start()

    def render(self, content: Content) -> str:
        """The prompt as text, with the prefill."""
        return self._apply_template(content) + self.config.prefill

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenise rendered prompts. Each starts with one BOS if the model expects it, and gets no EOS."""
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        start = self._start_ids
        return [ids if ids[: len(start)] == start else start + ids for ids in encoded]

    def keep_end(self, content: Content) -> list[int] | None:
        """The ids after cutting the start of the question until the prompt fits; None if nothing of it can stay."""
        question = content if isinstance(content, str) else content[-1]["content"]

        def ids_without(characters: int) -> list[int]:
            rest = question[characters:]
            shortened = rest if isinstance(content, str) else [*content[:-1], {**content[-1], "content": rest}]
            return self.encode([self.render(shortened)])[0]

        cut = bisect_left(range(len(question)), True, key=lambda n: len(ids_without(n)) <= self.config.max_length)
        return ids_without(cut) if cut < len(question) else None

    def _apply_template(self, content: Content) -> str:
        if self.template == "chat":
            return self._apply_chat_template(content)
        if not isinstance(content, str):
            require(len(content) == 1, f"it has several messages, and the template `{self.template}` holds one")
            content = str(content[0]["content"])
        before, after = _FIXED_TEMPLATES[self.template]
        return before + content + after

    def _apply_chat_template(self, content: Content) -> str:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if self.config.system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.config.system_prompt}, *messages]
        try:
            text = self.tokenizer.apply_chat_template(
                messages, chat_template=self.config.chat_template, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise UsageError(f"the chat template failed ({error}); see data.prompt") from error
        return str(text)

    def _opening_of_turn(self) -> str:
        """`r1` and the chat templates of reasoning models open a <think> tag, which format rewards must see."""
        question = "What is 1 + 1?"
        text = self._apply_template(question)
        require(question in text, "The chat template leaves out the question. Check data.prompt.chat_template.")
        opening = re.search(r"<think>\s*\Z", text)
        return opening.group() if opening else ""

    def _end_ids(self) -> tuple[int, ...]:
        """How the template in use closes a turn, and how the tokenizer's own does, which the model has learnt.

        A base model's files often name only the end of a document. A fixed template closes each turn as the user's.
        """
        if self.template == "chat":
            in_use = _end_of_turn(self.tokenizer, self.config.chat_template)
        else:
            in_use = _leading_marker(self.tokenizer, _FIXED_TEMPLATES[self.template][1])
        return tuple(sorted(token for token in {in_use, _end_of_turn(self.tokenizer)} if token is not None))

    def _ids_added_at_start(self) -> list[int]:
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        return probe["input_ids"][: len(list(takewhile(bool, probe["special_tokens_mask"])))]
