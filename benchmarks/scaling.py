"""How time and memory grow when one size is multiplied by ten, and whether memory stays flat over a long run.

    python -m benchmarks.scaling

The model is a random two-layer Llama, so that the vocabulary and our own bookkeeping dominate what is measured.
"""

import json
import tempfile
import time
from pathlib import Path

from benchmarks.isolated import print_table, run_isolated
from benchmarks.workloads import checksum_reward

QWEN_VOCABULARY, SMALL_VOCABULARY = 151_936, 1000
SIZES = [(192, 1, 8), (1920, 1, 8), (32, 4, 8), (32, 40, 8), (32, 4, 80)]
"""Completion length, prompts per rollout, and group size."""


def save_model(folder, vocab_size):
    import tokenizers
    import transformers

    vocabulary = {"<end>": 0} | {str(i): i for i in range(1, vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=vocab_size, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def write_rows(path, count):
    with path.open("w", encoding="utf-8") as file:
        for row in range(count):
            prompt = " ".join(str(1 + (row * 31 + word * word) % 997) for word in range(30))
            print(json.dumps({"prompt": prompt, "has_signal": True}), file=file)
    return path


def train(model, rows, steps, completion_length, prompts_per_rollout, group_size):
    """The seconds until the first step, and each step's seconds and resident GB. The loss has exact entropy."""
    import lightning
    import psutil

    import maxent_lightning as ml

    history = []

    class Watch(lightning.Callback):
        def on_train_start(self, *_):
            history.append(time.perf_counter() - started)

        def on_train_batch_end(self, trainer, module, outputs, *_):
            history.append((outputs["metrics"]["train/time/step"], psutil.Process().memory_info().rss / 1e9))

    module = ml.MaxEntGRPO(
        ml.PolicyConfig(str(model)),
        ml.GenerationConfig(group_size, completion_length),
        ml.RewardConfig([checksum_reward]),
        ml.ObjectiveConfig(alpha=0.01),
    )
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    run, callbacks = tempfile.mkdtemp(dir=model.parent), [Watch(), ml.MetricsFile(), ml.HealthCheck()]
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, default_root_dir=run, callbacks=callbacks, **quiet)
    started = time.perf_counter()
    trainer.fit(module, ml.PromptDataModule(str(rows), prompts_per_rollout=prompts_per_rollout))
    return history[0], history[1:]


def main(folder):
    large, small, rows = folder / "large", folder / "small", write_rows(folder / "rows.jsonl", 1000)
    run_isolated(save_model, large, QWEN_VOCABULARY)
    run_isolated(save_model, small, SMALL_VOCABULARY)

    table = []
    for length, prompts, group_size in SIZES:
        (_, [(seconds, _)]), peak = run_isolated(train, large, rows, 1, length, prompts, group_size)
        table.append(
            {
                "Completion length": length,
                "Prompts": prompts,
                "Group size": group_size,
                "s/step": f"{seconds:.1f}",
                "Peak GB": f"{peak:.2f}",
                "All logits would be, GB": f"{4e-9 * QWEN_VOCABULARY * length * prompts * group_size:.1f}",
            }
        )
    print_table(table)

    table = []
    for count in (100_000, 1_000_000):
        (seconds, _), peak = run_isolated(train, small, write_rows(folder / "many.jsonl", count), 1, 4, 4, 8)
        table.append({"Rows": f"{count:,}", "Seconds to load": f"{seconds:.0f}", "Peak GB": f"{peak:.2f}"})
    print_table(table)

    (_, steps), _ = run_isolated(train, small, rows, 500, 8, 4, 8)
    print_table([{"Step": step, "Resident GB": f"{steps[step - 1][1]:.3f}"} for step in (10, 50, 250, 500)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
