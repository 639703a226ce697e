"""What `Evaluation` and `BenchmarkSuite` share: their schedule, their sets, and the work on a host."""
