"""The code that serves both ``lightning`` and ``pytorch_lightning``, and so imports neither."""
