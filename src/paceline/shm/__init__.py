"""Memory shared between the processes of a host, and how they wait for and watch each other.

- `segment`: anonymous shared memory, and its mapping into a process.
- `fd_passing`: sends a file descriptor to another process of the same user.
- `peers`: finds the ranks that share a host, and notices when one of them ends.
- `atomics`: atomic operations and system calls for compiled code.
- `libc`: calls into the C library from compiled code, and a mutex that outlives its owner.
- `wait`: waits for a shared counter, by spinning and then on a futex.
- `notification`: a counter whose waiter sleeps on a socket, so that it can wait for several.
- `ring`: a single-producer, single-consumer ring buffer of bytes.
"""
