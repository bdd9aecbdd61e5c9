"""The SSA graph, its scheduler, and its pictures and traces."""
