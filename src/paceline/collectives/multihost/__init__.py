"""The transport for ranks that cannot all share memory.

- `transport`: `MultiHostTransport`, which ties the rest together and explains failures.
- `comparison`: the exchange that begins every call, in which ranks compare their calls.
- `hierarchical`: the algorithms, in shared memory within each host and over the network between hosts.
- `topology`: which ranks share a host, and which slice of a buffer each one sends.
- `connections`: a rank's own TCP connections to other hosts, for control messages and pieces up to 4 MiB.
- `gloo`, `p2p`: Gloo, for larger pieces and for a program's own send and recv.
"""
