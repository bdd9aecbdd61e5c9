"""Messages between processes: one protocol over shared memory, TCP and gRPC."""
