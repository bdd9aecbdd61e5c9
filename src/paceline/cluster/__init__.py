"""Who this process is, where its peers are, and which cores are its own."""
