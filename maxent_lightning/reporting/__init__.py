"""The HTML report of a run, and the comparison of several. Nothing here imports torch or Lightning."""

from maxent_lightning.reporting.page import write_report

__all__ = ["write_report"]
