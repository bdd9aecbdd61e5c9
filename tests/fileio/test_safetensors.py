import pytest
import safetensors.torch as library
import torch
import xxhash

from paceline.fileio import safetensors
from paceline.fileio.checksummed import create_synced
from paceline.fileio.safetensors import SafetensorsReader

TENSORS = {
    "bytes": torch.arange(3, dtype=torch.uint8),
    "scalar": torch.tensor(2.5, dtype=torch.float64),
    "empty": torch.empty(0, 3),
    "transposed": torch.arange(600.0 * 600).view(600, 600).t(),  # More than a chunk.
}


def test_the_library_reads_what_is_written(tmp_path):
    with create_synced(tmp_path / "file") as file:
        file.write(safetensors.serialize(TENSORS))
    written = (tmp_path / "file").read_bytes()
    assert file.size == len(written)
    assert file.checksum == safetensors.checksum(TENSORS) == xxhash.xxh3_64_hexdigest(written)
    torch.testing.assert_close(library.load(written), TENSORS, rtol=0, atol=0)


def test_what_the_library_wrote_is_mapped_and_read(tmp_path):
    library.save_file({name: each.contiguous() for name, each in TENSORS.items()}, tmp_path / "f", {"a": "b"})
    with open(tmp_path / "f", "rb") as file:
        reader = SafetensorsReader(file, "f")
        mapped = reader.map_tensors(safetensors.map_file(file))
        read = {name: reader.read_tensor(name) for name in reader.entries}
    assert reader.metadata == {"a": "b"}
    assert reader.declared_bytes() == reader.file_bytes
    torch.testing.assert_close([mapped, read], [TENSORS, TENSORS], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "offsets"),
    [([3], [0, 8]), ([2], [0, 0]), ([2], [4, 12]), ([2], [-8, 0]), ([-2], [8, 0]), ([1 << 62], [0, 1 << 64])],
)
def test_an_entry_that_does_not_fit_the_file_is_refused(tmp_path, shape, offsets):
    header = safetensors.encode_header({"x": {"dtype": "F32", "shape": shape, "data_offsets": offsets}})
    (tmp_path / "f").write_bytes(header + bytes(8))
    with open(tmp_path / "f", "rb") as file:
        reader = SafetensorsReader(file, "f")
        with pytest.raises(ValueError, match="f has no room for the tensor"):
            reader.read_tensor("x")
        with pytest.raises(ValueError, match="f has no room for the tensor"):
            reader.map_tensors(safetensors.map_file(file))


def test_a_header_longer_than_the_file_is_refused(tmp_path):
    (tmp_path / "f").write_bytes((1 << 60).to_bytes(8, "little") + b"{}")
    with open(tmp_path / "f", "rb") as file, pytest.raises(ValueError, match="f is truncated"):
        SafetensorsReader(file, "f")
