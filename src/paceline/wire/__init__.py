"""Messages between processes: one protocol of frames, over shared memory, TCP and gRPC.

From the bottom up:

- `address`: the forms of an address, and which transport each selects.
- `stream`, `transports/`: a non-blocking stream of bytes, and its three implementations.
- `secret`, `handshake`: how the two ends of a stream authenticate each other.
- `connection`: frames on a stream.
- `loop`, `driver`: the event loop that serves connections, and the choice of the thread that runs it.
- `rpc/`: the client and the server that the store, channels, services, launchers and collectives build on.
- `endpoint/`: `paceline.Endpoint`, which sends values by key. `keys` says what a key may be.
"""
