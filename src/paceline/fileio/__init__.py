"""File operations that checkpoints, saved programs, the store's journal and the kernel cache share.

- `atomic`: replacing a file atomically, and syncing and locking folders. It does not import PyTorch.
- `checksummed`: writing a large file to the disk while hashing it. Nor does this.
- `safetensors`: the reader and the writer of the safetensors format.
- `damage`: one clear error for whatever a malformed file causes.
"""
