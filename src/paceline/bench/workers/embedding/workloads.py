"""What `paceline bench embedding` trains. Ids are uniform, or with `is_zipf` follow Zipf's law."""

from typing import NamedTuple


class LookupWorkload(NamedTuple):
    """A look-up and an update in one table: `batch` ids among `rows`, summed in bags of `bag`.

    Only Paceline has the settings from `dtype` on. With `is_served`, the table is in a server process.
    """

    optimizer: str = "adagrad"
    is_zipf: bool = False
    rows: int = 1_000_000
    batch: int = 16_384
    dim: int = 64
    bag: int = 1
    dtype: str = "float32"
    max_rows: int | None = None
    is_served: bool = False
    prefetches: bool = False

    @property
    def suits_peers(self) -> bool:
        """Whether it uses none of the settings that only Paceline has."""
        return self.dtype == "float32" and not (self.max_rows or self.is_served)


class DlrmWorkload(NamedTuple):
    """A step of a DLRM on a joint batch of `batch`. `bottom` and `top` are its MLPs' hidden widths."""

    optimizer: str = "adagrad"
    is_zipf: bool = False
    rows: int = 100_000
    batch: int = 2048
    dim: int = 64
    bottom: tuple[int, ...] = (128,)
    top: tuple[int, ...] = (128,)


TableWorkload = LookupWorkload | DlrmWorkload
