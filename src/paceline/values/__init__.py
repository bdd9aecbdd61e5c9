"""What can be sent or stored, and the one codec for it.

- `ragged`, `sparse_rows`: the two tensor types that Paceline adds. `arguments` checks their arguments.
- `codec`: turns a value into a header and raw parts, and back. Its halves are `encoding` and `decoding`, and
  `format` is what they agree on.
- `memory`: tensors as bytes, and bytes as tensors.
- `recycling`: reuses the memory of large received values.
"""
