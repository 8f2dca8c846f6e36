"""The local tier: saves commit on each node first, and are copied on from there."""
