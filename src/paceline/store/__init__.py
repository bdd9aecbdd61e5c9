"""The KVStore and its parameter server."""
