"""The KVStore: tensors and embedding tables by key, held by parameter servers and updated by workers.

    api.py        `KVStore`, the class that users call.
    client/       The worker's side: it turns calls into requests, orders them, and sends them.
    server/       The server's side: it applies requests. recovery.py tells how a killed server comes back.
    persistence/  The files: a server's journal, and the records that it is made of.
    nccl/         The `nccl` store, which keeps its values on a GPU.

Both sides share:

    protocol.py   The requests, and the errors that answer them.
    layout.py     How a value is cut over servers, and into blocks.
    states.py     A key's optimizer state, as users see it.
    rules.py      Optimizers as data (`Rule`), and ready to run (`Updater`).
"""
