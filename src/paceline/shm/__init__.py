"""Memory shared between the processes of a host, and how they wait for and watch each other.

- `segment`: anonymous shared memory, and its mapping into a process.
- `fd_passing`: sends a file descriptor to another process of the same user.
- `peers`: finds the ranks that share a host, and notices when one of them ends.
- `atomics`: atomic operations and system calls for compiled code.
- `wait`: waits for a shared counter, by spinning and then on a futex.
- `ring`: a single-producer, single-consumer ring buffer of bytes.
"""
