"""Services: a function that other threads, processes and hosts can call.

- `server`: `listen_and_do` and `Service`.
- `client`: `call`.
- `protocol`: their messages, and `RemoteError`.
"""
