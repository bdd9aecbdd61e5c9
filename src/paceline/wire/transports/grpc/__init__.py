"""The gRPC transport: each stream is one call of `Connect` in wire.proto.

- `calls`: starts and accepts the calls. gRPC is imported only there, on first use.
- `stream`: `GrpcStream`, the queues between a call's threads and the stream's owner.
- `tls`: reads and checks the certificates.
"""
