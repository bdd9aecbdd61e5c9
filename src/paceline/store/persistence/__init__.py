"""The store's files. docs/formats.md specifies them.

records.py  Files of checksummed records: journals, and files of optimizer states.
journal.py  A durable server's write-ahead log: a snapshot, and then the changes since.
"""
