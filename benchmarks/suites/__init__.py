"""One module a suite. Each has ``run(settings, workload) -> Outcome``."""
