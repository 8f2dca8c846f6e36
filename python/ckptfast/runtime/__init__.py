"""Threads, waiting with deadlines, progress, and the queue of background saves."""
