"""The parts of `HealthCheck` that need no Trainer: what it remembers, what it looks for, and what it advises."""
