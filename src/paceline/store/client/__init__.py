"""The worker's side of a store. A call goes from `KVStore` down this list:

    arguments.py   Checks the keys and tensors of a call.
    transfers.py   Turns its tensors into requests, block by block, and compresses them.
    operations.py  `StoreCall`, a batch of requests, and the scheduler that orders calls.
    client.py      `StoreClient`: runs calls and waits for them, and opens and closes the store.
    stubs.py       The queue of requests to one server, and the stub of a server in this process.
    remote.py      The stub of a server on the network, which reconnects and resends.

Beside that path:

    connect.py     Finds a new store's servers and workers.
    keys.py        Creates keys, and looks up those of other workers.
    optimizers.py  Sends this worker's optimizer settings.
    pieces.py      Reads and writes values and optimizer state, in pieces that fit any number of servers.
    saving.py      Checkpoints, state dicts and files of optimizer states.
    interrupts.py  Defers Ctrl-C while a call changes the client.
    status.py      Asks a server for its metrics, for `paceline status`.
"""
