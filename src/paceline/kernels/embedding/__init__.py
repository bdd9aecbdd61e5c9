"""The data structures of embedding tables on one host, and the operations on rows that sparse data needs.

- `table`: `GrowingTable`, which joins an index and its rows, and admits and evicts ids.
- `hash_index`: the hash map from an id to the number of its row.
- `table_rows`: the memory of the rows and their optimizer state, and the rows' initial values.
- `ids`: hashing ids, removing repeats, and assigning ids to servers.
- `row_moves`: gathering rows, and summing the rows of repeated ids.
"""
