"""GRPO and its maximum-entropy variants on PyTorch Lightning."""

__version__ = "0.1.0"
