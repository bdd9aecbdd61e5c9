"""The backend of a channel that the processes of one host share, in memory that survives any of them.

- `backend`: `ShmBackend`, which sends and receives.
- `attachment`: its base class, which maps the memory and watches the other holders.
- `fd_server`: passes the memory's descriptor to another process.
- `layout`: a message's bytes.
- `zero_copy`: large received values that stay where the sender wrote them.
- `entries`, `operations`, `heap`: the compiled code, from what Python calls down to the allocator.
"""
