"""The model card of an upload."""

import re
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import ModelCardData

from maxent_lightning import __version__
from maxent_lightning.config.method import MethodConfig
from maxent_lightning.config.source_names import MODEL_ID

_HEADLINE = re.compile(r"train/reward|paper_eval/avg|eval/(greedy/)?(reward|(mean|pass|distinct)_at_\d+)")


def model_card(
    repo_id: str,
    revision: str,
    *,
    base_model: str,
    is_adapter: bool,
    step: int,
    metrics: Mapping[str, float],
    config: MethodConfig | None,
) -> str:
    """`config` is None for a model that another module has trained. No path of this machine is given away."""
    is_hub_id = MODEL_ID.fullmatch(base_model) and not Path(base_model).exists()
    data = ModelCardData(
        base_model=base_model if is_hub_id else None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["maxent-lightning", *(["reinforcement-learning", config.objective.name] if config else [])],
    )
    origin = f"`{base_model}`" if is_hub_id else "A causal language model"
    method = f" of `{config.objective.name}`" if config else ""
    rows = [f"| `{name}` | {value:.4g} |" for name, value in sorted(metrics.items()) if _HEADLINE.fullmatch(name)]
    lines = [
        f"---\n{data.to_yaml()}\n---\n",
        f"# {repo_id.split('/')[-1]}\n",
        f"{origin} after {step} optimizer steps{method}, saved by maxent-lightning {__version__}.\n",
        "```python\nfrom transformers import AutoModelForCausalLM\n",
        f"model = AutoModelForCausalLM.from_pretrained({repo_id!r}, revision={revision!r})\n```",
        *(["\n| Metric | Latest value |\n|---|---|", *rows] if rows else []),
    ]
    return "\n".join(lines) + "\n"
