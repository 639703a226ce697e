"""Settings, as small frozen dataclasses. Nothing here imports torch, so they load and validate at once."""
