"""`paceline.Endpoint`: values sent and received by key, with flow control for each key.

- `endpoint`: the public class.
- `sender`: the connection to one address, and the values that wait for it.
- `receiver`: the connections from other endpoints, and the inbox that matches values to `recv` calls.
- `protocol`: the messages, and the credit that they cost.
"""
