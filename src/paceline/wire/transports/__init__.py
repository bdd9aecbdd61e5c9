"""The implementations of `Stream`.

- `shm`: a ring in shared memory each way, between processes of one host and user.
- `tcp`: a socket, with the detection of a host that has gone silent.
- `grpc/`: one streaming gRPC call, optionally with TLS.
"""
