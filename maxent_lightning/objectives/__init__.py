"""The mathematics of the method, as pure tensor functions.

Axes, here and throughout the package: P prompts, G completions per prompt, N completions (P x G in a whole rollout),
T tokens of the longest completion, V tokens in the vocabulary.
"""
