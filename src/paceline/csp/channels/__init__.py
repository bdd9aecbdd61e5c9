"""Go's channels, between threads, processes and hosts.

A `Channel` refers to this process's `ChannelRef`, whose *backend* changes as the channel is passed on: it
starts as a deque, and moves into shared memory when another process gets it. A process that cannot share
that memory connects to the channel's *server*, in the process that passed the channel on.
Each process that has the channel is one of its *holders*.

From the top down:

- `channel`: the public `Channel` and `select`.
- `fork`, `sharing`: how a channel reaches another process, and what happens to it when this one exits.
- `server`: runs the calls of holders on other hosts.
- `selection`: the algorithm by which a call blocks, on one channel or several.
- `local`, `shm/`, `remote/`: the three backends.
- `core/`: the interface of a backend, and what all three build on.
- `messages`: values as channels hold them.
"""
