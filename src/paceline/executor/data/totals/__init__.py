"""Running totals that count each sample once.

- `reductions`: `executor.sum`, and the check of the program's own collectives.
- `metrics`: torchmetrics.
- `loss_total`: totals of `loss * len(x)`.
"""
