"""Files of checksummed records."""

import os

import pytest
import torch

from paceline.store.persistence.records import read_records, write_records

ONES = torch.ones(6, 4)


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :]


def test_records_return_as_they_were_written(tmp_path):
    write_records(tmp_path / "f", "things", iter([None, {"a": ONES.bfloat16()}, b"", torch.ones(0)]))
    nothing, tree, empty, tensor = read_records(tmp_path / "f", "things")
    assert (nothing, empty, tensor.shape) == (None, b"", (0,))
    assert torch.equal(tree["a"], ONES.bfloat16())


def test_any_cut_or_changed_byte_of_a_record_file_is_refused(tmp_path):
    write_records(path := tmp_path / "f", "things", [1, ONES[0]])
    content = path.read_bytes()
    with pytest.raises(ValueError, match="f holds things, not others"):
        list(read_records(path, "others"))
    path.write_bytes(content.replace(b"things 1", b"things 2"))
    with pytest.raises(ValueError, match="f has format 2, but"):
        list(read_records(path, "things"))
    for at in range(len(content)):
        for damaged in (content[:at], flipped(content, at)):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=str(path)):
                list(read_records(path, "things"))


def test_a_failed_write_leaves_the_old_record_file(tmp_path):
    write_records(tmp_path / "f", "things", [1])
    with pytest.raises(TypeError, match="of type object"):
        write_records(tmp_path / "f", "things", [2, object()])
    assert (os.listdir(tmp_path), list(read_records(tmp_path / "f", "things"))) == (["f"], [1])
