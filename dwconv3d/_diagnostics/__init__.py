"""`check`, `compare` and `explain`, and what they share with the benchmarks."""
