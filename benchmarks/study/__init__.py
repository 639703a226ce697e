"""Which objective keeps answers diverse: every method, tuned alike, on held-out prompts. docs/study.md has the results."""
