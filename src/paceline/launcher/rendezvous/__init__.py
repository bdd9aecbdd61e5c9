"""How the launchers of a job agree on each attempt: its hosts, its store, its servers and its end.

Torchelastic's rendezvous is not used. It unpickles what it finds in a store that anyone can write, and tells
no host why another failed.

handler: what an agent asks of its rendezvous, and the answer for a job on one host.
client: the handler of a launcher in a job across hosts.
server: the decisions, made in the launcher at the rendezvous endpoint.
messages: what the two send each other.
"""
