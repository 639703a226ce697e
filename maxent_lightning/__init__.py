"""GRPO and its maximum-entropy variants on PyTorch Lightning.

Names are imported when first used, because torch and Lightning take seconds that `--help` and `convert` can spare.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "callbacks.benchmark_suite": ["BenchmarkSuite"],
    "callbacks.completions": ["CompletionLog"],
    "callbacks.evaluation": ["Evaluation"],
    "callbacks.progress": ["ProgressBar"],
    "callbacks.wandb_id": ["KeepWandbId"],
    "callbacks.checkpoint": ["Checkpoint"],
    "callbacks.ema": ["WeightAverage"],
    "callbacks.export": ["Export"],
    "callbacks.health": ["HealthCheck"],
    "callbacks.hub": ["HubUpload"],
    "callbacks.metrics_file": ["MetricsFile"],
    "callbacks.report": ["Report"],
    "callbacks.start": ["resume"],
    "config.control": [
        "AdaptiveAlphaConfig",
        "BetaControlConfig",
        "ControlConfig",
        "MetaControlConfig",
        "TargetEntropyConfig",
        "TauControlConfig",
    ],
    "config.data": ["LoaderConfig", "PromptConfig", "SourceConfig"],
    "config.generation": ["GenerationConfig"],
    "config.method": ["MethodConfig"],
    "config.objective": ["ClipConfig", "ListwiseConfig", "ObjectiveConfig", "SeedGrpoConfig", "XdrConfig"],
    "config.optimization": ["OptimizerConfig", "UpdateConfig"],
    "config.plugins": ["Advantage", "Aggregation", "EntropyTerm", "Surrogate"],
    "config.policy": ["EmaConfig", "LoraConfig", "PolicyConfig", "ReferenceConfig"],
    "config.rewards": [
        "CodeConfig",
        "CosineConfig",
        "GraderConfig",
        "OverlongConfig",
        "RepetitionConfig",
        "RewardConfig",
    ],
    "control": ["Controls"],
    "data": ["PromptDataModule"],
    "errors": ["RunError", "UsageError"],
    "learning.learner": ["Learner"],
    "module": ["MaxEntGRPO"],
    "parallel": ["load_models", "parallel_for"],
    "policy.model": ["Policy"],
    "policy.optimizer": ["make_optimizer"],
    "policy.scoring": ["Scores", "score"],
    "reporting": ["write_report"],
    "rewards": ["RewardSet"],
    "sampling.actor": ["Actor"],
    "sampling.builtin": ["BuiltinSampler"],
    "sampling.vllm": ["VllmColocatedSampler", "VllmServerSampler"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return vars(import_module(f"{__name__}.{_HOMES[name]}"))[name]


def __dir__() -> list[str]:
    return __all__
