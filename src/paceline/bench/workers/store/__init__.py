"""The candidates of `paceline bench store`: each is one client, and the parameter server that it starts.

workloads.py  What they push and pull.
base.py       How a workload is prepared, checked against NumPy and timed.
ours.py       Paceline's client and server.
mxnet.py      MXNet's.
"""
