"""The distribution that completions are drawn from, whichever sampler draws them."""

from dataclasses import KW_ONLY, dataclass, replace

from maxent_lightning.config.checks import above, at_least, between
from maxent_lightning.errors import require


@dataclass(frozen=True)
class GenerationConfig:
    """How completions are drawn. A model's own generation_config.json contributes only its end tokens."""

    num_generations: int = 8
    """Completions per prompt: the size of a group."""
    max_completion_length: int = 256
    """Most tokens in a completion."""
    _: KW_ONLY
    temperature: float = 1.0
    """Divides the logits, for sampling and for training alike."""
    top_p: float = 1.0
    """Draw only from the likeliest tokens that together have this much probability."""
    top_k: int | None = None
    """Draw only from this many likeliest tokens; 1 is greedy decoding."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit for each time that it occurs in the completion so far."""
    presence_penalty: float = 0.0
    """Subtracted from a token's logit once if it occurs in the completion so far."""
    stop: list[str] | None = None
    """Strings that end a completion; null means those of the prompt template."""
    include_stop: bool | None = None
    """Whether rewards see the stop string; null means only for a template's, or with </answer>. It always trains."""
    stop_at_first_box: bool = False
    """End a completion with the token that closes its first \\boxed{...}."""

    def __post_init__(self) -> None:
        section = "model.generation"
        at_least(1, section, num_generations=self.num_generations, max_completion_length=self.max_completion_length)
        at_least(1, section, top_k=self.top_k)
        above(0, section, temperature=self.temperature, top_p=self.top_p)
        between(0, 1, section, top_p=self.top_p)
        between(-2, 2, section, frequency_penalty=self.frequency_penalty, presence_penalty=self.presence_penalty)
        require(not isinstance(self.stop, str), f"{section}.stop must be a list of strings.")
        require(all(self.stop or ()), f"{section}.stop holds an empty string.")

    def greedy(self) -> "GenerationConfig":
        """The same limits and stops, for one completion of the likeliest tokens."""
        return replace(self, num_generations=1, top_k=1, top_p=1.0, frequency_penalty=0.0, presence_penalty=0.0)

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty)

    @property
    def is_filtered(self) -> bool:
        """Whether tokens come from another distribution than the one that is trained."""
        return self.top_p < 1 or self.top_k is not None or self.has_penalties
