"""Measuring a model on held-out prompts: all that the evaluation callbacks are made of."""
