"""A checkpoint's format on disk. docs/formats.md describes it.

- `folders`: the transaction that replaces a folder's checkpoint atomically.
- `manifest`: the JSON file that lists all the others.
- `encoding`: nested values as JSON, with their tensors set aside.
- `tensor_files`: the files of those tensors.
- `piece_files`: the files of streamed objects.
"""
