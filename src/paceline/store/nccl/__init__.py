"""The `nccl` store: one process, whose pushes are summed and applied on a GPU.

store.py         `NcclStore`: decides whether a call runs on the GPUs, and moves its keys there or back.
launch_queue.py  Orders the keys of pending calls, and batches them into launches.
root_gpu.py      Runs one launch: a reduce, the update, and a broadcast.
"""
