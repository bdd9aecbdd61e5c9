"""The words in which every kind of channel talks to `choice`.

Receivers always pull. A sender that finds no room leaves an offer, which it may take back until it is
accepted. So a waiting call is bound to nothing but its one offer, and a select needs no common lock.
"""

# What a seat is: a waiting receiver, a select that could send, or a value that waits for room.
RECEIVER, SENDER, OFFER = range(3)

# How a seat stands. LIKELY: a partner waits, but has yet to act. The last two are for offers alone.
IDLE, LIKELY, READY, ACCEPTED, REFUSED = range(5)
