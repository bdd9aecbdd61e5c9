"""What a process knows about the job and the host that it runs in, whoever started it.

identity: its rank and the job's size, from the environment.
slurm: what `srun` tells a task.
bootstrap: joining a job that has no launcher.
tcp_store: opening the job's `TCPStore`, and finding it.
seeding: common random streams for the tasks of `srun`.
rendezvous: how the ranks of a group exchange set-up data through a store.
deadline: the notice and the timeout of a wait for other ranks.
address: the IP address at which peers reach this process.
cores, gpus: the CPUs and the GPU that are a worker's own.
exits: whether this process is exiting cleanly.
netns: several hosts on one machine, for tests and benchmarks.
"""
