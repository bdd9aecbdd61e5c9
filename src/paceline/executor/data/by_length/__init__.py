"""Shares by length: each rank gets samples of similar length, so that it pads less and all finish together.

- `shares`: the loop, in which ranks compare their samples' lengths and trade samples before collating.
- `lengths`: measures a sample of any form.
- `partition`: chooses each rank's samples.
- `transfer`: moves samples between ranks.
- `collation`: finds out whether a collate function allows samples to move.
- `rollback`: undoes what those trial calls do to the function's state.
- `row_order`: puts the ranks' joined rows back in the joint batch's order.
"""
