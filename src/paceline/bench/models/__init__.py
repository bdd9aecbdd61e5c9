"""The models that benchmarks train, each with its optimizers, its batches and its loss.

catalog.py     Their names, and `load`.
networks.py    The architectures.
workloads.py   Those that train on random batches.
pretrained.py  Those from Hugging Face, which are fine-tuned on text.
flops.py       Counts the floating-point operations of a step.
shapes.py      The shapes of ResNet-50's parameters, for benchmarks that need no model.
"""
