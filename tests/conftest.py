import os

# Tests run side by side, and OpenMP's threads would spin on cores that their own team is waiting for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
