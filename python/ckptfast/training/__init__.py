"""Checkpoints for a training run: retention, resuming and preemption."""
