"""Checkpoints: safetensors files and a JSON manifest, saved atomically, and loaded whole or not at all.

- `saving` and `loading`: `paceline.save` and `paceline.load`, each a short list of stages.
- `collective_call`: runs a stage on all ranks, so that they succeed or fail together.
- `objects`: models, optimizers and other objects with a `state_dict`.
- `streamed`: the protocol of objects too large for a state dict. `streamed_loading` loads them.
- `storage/`: the format on disk.
"""
