"""The pairs of `paceline bench calls`. Every module here is imported, and registers its own with `@pair`.

checkpoints.py  `save` and `load`.
jobs.py         A job's calls, and the less usual collectives.
messages.py     Endpoints and services.
programs.py     Captured programs.
stores.py       The KVStore.
tables.py       Embedding tables.
tasks.py        Channels and tasks in one process.
training.py     The executor.
values.py       `Ragged` and `SparseRows`.
"""
