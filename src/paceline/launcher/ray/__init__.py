"""Jobs whose workers are Ray's actors. `paceline.ray` is what users import.

launch: starts the actors, runs a function on them, and names the one that fails.
bootstrap: makes a job of actors that are already running, be they those or Ray Train's.
"""
