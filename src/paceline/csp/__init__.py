"""Go-style concurrency (communicating sequential processes) between threads, processes and hosts.

- `channels/`: `Channel` and `select`.
- `tasks`: `go`, `parallel_for` and `parallel_do`.
- `services/`: `listen_and_do` and `call`, a remote procedure call whose requests run as tasks.
- `thread_state`: PyTorch's per-thread modes, which a task inherits from its starter.
"""
