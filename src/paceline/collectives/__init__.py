"""The process group, and its `torch.distributed` face."""
