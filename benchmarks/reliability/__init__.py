"""Tests of the promises under faults, bad input and load. docs/reliability.md describes them."""
