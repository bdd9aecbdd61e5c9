"""The server's side of a store. It runs in a process of its own, or inside a worker.

server.py        `StoreServer`: the main loop of a standalone server.
service.py       Receives requests from the network and sends the replies.
state.py         `ServerState`: the state machine that checks, applies and logs each request.
replies.py       What each request is answered with, and when.
membership.py    How workers join, reconnect and leave.
groups.py        The records of namespaces, worker groups and workers.
rounds.py        Sums the workers' pushes to one key, and holds back the pulls that must wait.
spill_buffer.py  Holds pushes that wait for their round, in memory and then on disk.
shard.py         This server's rows of a tensor, and their optimizer state.
table_shard.py   The same for an embedding table.
recovery.py      How a killed server recovers. Start there for durability.
snapshot.py      Serialises a `ServerState`.
metrics.py       The counters of `paceline status`.
"""
