"""Go-style concurrency: channels, select, tasks and services."""
