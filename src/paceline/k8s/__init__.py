"""Jobs on Kubernetes. It needs the `k8s` extra, and its two public functions are exported here.

manifest: the Kubernetes objects of a job, and their YAML.
discovery: asks the API server for a job's pods.
names: the variables and labels on which the two agree.
"""

from paceline.k8s.discovery import self_address, worker_addresses

__all__ = ["self_address", "worker_addresses"]
