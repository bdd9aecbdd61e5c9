"""The backend of a channel that lives on another host. `channels/server.py` is the other end.

- `backend`: `RemoteBackend`, and the request that makes a `send`, `recv` or `select` there.
- `client`: this process's connection to one server.
- `protocol`: the messages.
"""
