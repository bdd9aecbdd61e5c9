"""What can be sent or stored, and the one codec for it."""
