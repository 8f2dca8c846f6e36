"""Benchmarks of ckptfast beside its peers. Run ``python -m benchmarks --help``."""
