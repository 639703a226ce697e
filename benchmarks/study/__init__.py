"""Which objective keeps answers diverse? docs/study.md has the method and the results."""
