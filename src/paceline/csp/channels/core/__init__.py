"""The interface of a channel's backend, and what all backends build on.

- `backend`: the protocols that the three backends implement.
- `states`: the roles and states of a blocked call.
- `waiter`: a blocked call, and its entries in channels' wait queues.
- `refs`: this process's reference to a channel, and the handle with which another process gets one.
- `element_types`: what a typed channel accepts.
- `leases`: keeps a socket or a thread for as long as some channel uses it.
"""
