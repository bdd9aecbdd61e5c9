"""What `paceline bench calls` times: pairs of a public call and the plainest code that gives its result.

pairs.py   What a pair is, the `@pair` decorator, and how the two sides' results are compared.
inputs.py  Data and an optimizer that several pairs use.
worker.py  One rank of one side.
topics/    The pairs, in a module for each part of Paceline.
"""
