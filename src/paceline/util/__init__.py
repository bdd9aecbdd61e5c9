"""Plumbing that several packages share: threads, retries, exit hooks and nested values."""
