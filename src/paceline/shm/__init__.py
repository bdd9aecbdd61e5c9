"""Memory shared between the processes of a host, and how they wait for and watch each other."""
