"""Shard geometry, the write plan, and coordination between ranks."""
