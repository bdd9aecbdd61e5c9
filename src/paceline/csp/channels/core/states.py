"""The roles and states of a blocked call. They are plain integers, because compiled code uses them too.

Receivers always pull. A sender that finds no room leaves an *offer*, which it may withdraw until it is
accepted. So a blocked call is bound to nothing but its one offer, and a select needs no common lock.
"""

# Roles. A channel has a wait queue for each.
RECEIVER = 0
SENDER = 1  # A select that could send, but has offered nothing.
OFFER = 2  # A value that waits for room or for a receiver.

# What `poll` says of a role.
IDLE = 0
HAS_PARTNER = 1  # A call in the opposite role waits, but has yet to act.
READY = 2  # The call can be made now without blocking.
ACCEPTED = 3  # The offer was delivered.
REFUSED = 4  # The offer will never be, because the channel is closed.
