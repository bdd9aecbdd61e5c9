"""Follows each sample through the operators of a watched step, to find the sums over samples and any mixing.

- `watcher`: the object that the executor drives. `state`: what its parts share.
- `tags`: what is known of a tensor. `rows`: which sample owns each entry. `store`: where tags are kept.
- `batch`: tags a share. `operators`: tags the results of each `operation`, by the `rules/` and `history`.
- `functions`: what only Python's level shows. `composites`: calls that are tagged as a whole.
- `counts/`: Python numbers that know how they grow with the share. `sizes`: makes them from tensors.
- `positions`: finds samples that have a role by position. `pairs`: the diagonal of a matrix of all pairs.
- `mixing`: the kinds of mixing, and their refusals.

Paceline's own code in a step calls `unwatched` and `declare_like`, which are from `util.current_watcher`.
"""

from paceline.executor.watch.counts.comparisons import running_branch
from paceline.executor.watch.counts.numbers import ShareNumber, ShareScaling
from paceline.executor.watch.tags import Kind, SumListener
from paceline.executor.watch.watcher import Watcher
from paceline.util.current_watcher import active, declare_common, declare_like, unwatched

__all__ = [
    "Kind",
    "ShareNumber",
    "ShareScaling",
    "SumListener",
    "Watcher",
    "active",
    "declare_common",
    "declare_like",
    "running_branch",
    "unwatched",
]
