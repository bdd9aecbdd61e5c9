"""The file of a saved program. docs/formats.md describes it.

- `files`: writes and reads the safetensors file, with its weights and its checksum.
- `encoding`: the IR as JSON.
- `validation`: what the IR from a file must satisfy before anything is built from it.
"""
