"""Benchmarks. Each shows opserve beside its peers in the same run: see docs/performance.md."""
