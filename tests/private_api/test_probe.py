import logging

import pytest

from paceline import PacelineError
from paceline._torch.probe import PrivateApi


@pytest.mark.parametrize(
    "lacking",
    [
        PrivateApi("The trick", "torch:Tensor.sum", "torch._C:_gone"),
        PrivateApi("The trick", "torch._gone:name"),
        PrivateApi("The trick", probe=lambda: object()._gone),
    ],
)
def test_a_missing_name_is_logged_once_or_raised_with_its_feature(lacking, caplog):
    with caplog.at_level(logging.WARNING, "paceline"):
        assert [lacking.is_available, lacking.is_available] == [False, False]
    (message,) = caplog.messages
    assert message.startswith("The trick is off")
    assert "_gone" in message
    with pytest.raises(PacelineError, match=r"The trick cannot run.*_gone"):
        lacking.require()


def test_present_names_are_silent(caplog):
    present = PrivateApi("The trick", "torch:Tensor._version")
    present.require()
    assert present.is_available
    assert caplog.messages == []
