"""Embedding tables that grow, and whose rows live in a store."""
