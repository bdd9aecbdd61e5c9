"""The client and the server that every Paceline protocol is built on.

They own a connection's set-up and its failures. A protocol subclasses them and adds only its messages.

- `server`: `RpcServer` listens and admits clients, and `RpcSession` is its end of one connection.
- `client`: `RpcClient` is the other end, `PendingRequests` matches answers to requests, and `PollingClient`
  is a ready-made client for a caller that waits for each message itself.
- `connector`: `Connector` opens an authenticated stream, and retries with backoff.
- `listener`: its counterpart, the sockets and threads with which an `RpcServer` accepts and authenticates.
"""
