"""Runs a `Watcher` on some iterations of a loop over `batches`, and acts on what it finds.

- `coordinator`: what loops and executors call.
- `padding`: finds a step that depends on how far its share is padded.
- `schedule`: which iterations are watched.
- `session`: one watcher, from a batch's delivery until the iteration after a step.
"""
