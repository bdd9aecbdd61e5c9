"""Jobs on Kubernetes: their manifests, and finding their pods. Needs the `k8s` extra."""

from paceline.k8s.discovery import self_address, worker_addresses

__all__ = ["self_address", "worker_addresses"]
