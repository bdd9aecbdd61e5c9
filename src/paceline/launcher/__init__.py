"""Starting a job's processes, watching them, and restarting them after a failure.

A job is a series of attempts, each with new workers, servers and ports. One launcher runs on each host.

api: the entry points, `paceline.launch` and what `paceline run` calls.
agent: one host's loop over the attempts.
workers, servers: starting, watching and stopping this host's processes.
child: the control channel to such a process, which also ends it with its launcher.
worker_main: what a worker process runs.
task: the user's script or function, and the report of how it ended.
failures: which of several failures to show, and in what words.
limits: how many workers and servers a host may have.
rendezvous/: how the launchers of a job agree on each attempt.
ray/: jobs whose workers are Ray's actors.
"""
