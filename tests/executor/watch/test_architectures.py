"""No architecture of transformers is refused, and its loss is found to be a function of the right sums."""

import pytest
from support import architectures
from support.watching import watching
from torch import nn

from paceline.executor.watch import Kind

pytest.importorskip("transformers")

BALANCING = ["scatter_add_", "sum", "sum"] * 2
# The last sums of each step. Any before them decide control flow, such as whether a mask is all true.
SUMS = {
    "distilbert": ["nll_loss_forward", "nll_loss_forward"],
    **dict.fromkeys(["mixtral", "qwen2_moe", "olmoe", "granitemoe"], ("nll_loss_forward", *BALANCING)),
    **dict.fromkeys(["deit", "vit_mae"], ("sum", "sum")),
    **dict.fromkeys(["wav2vec2", "wavlm"], ("mean",)),
    "segformer": ["nll_loss2d_forward"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_the_loss_is_a_function_of_sums(name):
    model, samples, collate = architectures.build(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):  # The executor would run it on the joint batch.
            module.eval()
    expected = list(SUMS.get(name, ["nll_loss_forward"]))
    for size in (1, 2, 3, 4):
        batch = collate(samples[:size])
        with watching(batch, size) as watcher:
            loss = model(**batch).loss
        watcher.note_loss(loss)
        assert (watcher.find_violation(loss, model) or watcher.find_role_by_position(model)) is None
        assert watcher.kind_of(loss) is Kind.SUMMED
        assert watcher.recorder.sums[-len(expected) :] == expected
