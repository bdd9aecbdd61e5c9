"""The candidates of `paceline bench embedding`.

workloads.py  What they train: one table alone, or a DLRM.
base.py       The DLRM, and how a workload is prepared, checked against a dense table and timed.
ours.py       Paceline's tables.
peers.py      PyTorch's sparse embeddings, FBGEMM and TorchRec.
"""
