"""What every tensor can do, wherever its data comes from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

from converter.tensor.dtypes import DType
from converter.tensor.origins import Watch

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
Shape: TypeAlias = tuple[int, ...]
# Bytes that are ready, or work that makes them and may run on any thread.
Piece: TypeAlias = "memoryview | Callable[[], Array]"

BLOCK_BYTES = 4 << 20
MAX_RANK = 32
# Lengths of zero aside. numpy refuses even an empty array whose other lengths are too great.
MAX_ELEMENTS = 1 << 56

# glibc keeps freed blocks for reuse only up to the size of the largest that it has seen freed. Without this
# one, which is never touched, each block of a megabyte would come from the kernel again, page by page.
bytes(2 * BLOCK_BYTES)


class Tensor:
    """A shape and a dtype, with data that is read on request and never cached."""

    __slots__ = ("name", "shape", "dtype", "size")

    def __init__(self, shape: Shape, dtype: DType, name: str = "") -> None:
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.size: int = prod(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the dense data, with types narrower than a byte packed."""
        return (self.size * self.dtype.bits + 7) // 8

    def pieces(self) -> Iterable[Piece]:
        """The data in C order and little-endian, cut so that pieces can be made side by side."""
        raise NotImplementedError

    def blocks(self) -> Iterator[memoryview]:
        """The bytes in C order, in blocks that end on element boundaries."""
        return map(piece_bytes, self.pieces())

    def raw(self) -> Array:
        """The whole array as `dtype.storage`: bit patterns, for the types that numpy lacks.

        It may be a view of the file, so it is not for the user to keep.
        """
        pieces = iter(self.pieces())
        first = list(islice(pieces, 2))
        if len(first) == 1:
            return piece_array(first[0], self.dtype).reshape(self.shape)
        return self._joined(chain(first, pieces))

    def borrowed(self) -> Array:
        """As `raw`, in the tensor's own type."""
        return self._typed(self.raw())

    def numpy(self) -> Array:
        """The whole array, as a copy that is the caller's own."""
        with Watch():
            return self._typed(self._joined(self.pieces()))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def _typed(self, raw: Array) -> Array:
        return raw.view(self.dtype.numpy()) if self.dtype.widened else raw

    def _joined(self, pieces: Iterable[Piece]) -> Array:
        import numpy as np

        whole = np.empty(self.shape, self.dtype.storage)
        flat, end = whole.reshape(-1), 0
        for piece in pieces:
            part = piece_array(piece, self.dtype)
            flat[end : end + len(part)] = part
            end += len(part)
        if end != self.size:
            raise ValueError(f"{self!r} gave {end:,} elements")
        return whole

    def __repr__(self) -> str:
        return f"Tensor({f'{self.name!r}, ' if self.name else ''}{self.dtype}{list(self.shape)})"


class Streamed(Tensor):
    """A tensor whose pieces come from a function."""

    __slots__ = ("_make_pieces",)

    def __init__(
        self, shape: Shape, dtype: DType, make_pieces: Callable[[], Iterable[Piece]], name: str = ""
    ) -> None:
        super().__init__(shape, dtype, name)
        self._make_pieces = make_pieces

    def pieces(self) -> Iterable[Piece]:
        return self._make_pieces()


def computed(shape: Shape, dtype: DType, compute: Callable[[], Array], name: str = "") -> Tensor:
    """A tensor that is worked out whole each time it is read."""
    return Streamed(shape, dtype, lambda: (compute,), name)


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def piece_array(piece: Piece, dtype: DType) -> Array:
    """A piece as a flat array of `dtype.storage`."""
    import numpy as np

    if isinstance(piece, memoryview):
        return np.frombuffer(piece, dtype.storage)
    return piece().ravel().view(dtype.storage)


def piece_bytes(piece: Piece) -> memoryview:
    return piece if isinstance(piece, memoryview) else piece().ravel().view("uint8").data
