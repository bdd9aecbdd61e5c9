"""Captured programs, their stored form, and the transpiler."""
