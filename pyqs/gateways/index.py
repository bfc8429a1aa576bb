"""Finding a job by its id."""

from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
_PAGE = 32


class Index(Generic[T]):
    """A dict would cost 42 bytes a job. Ids are consecutive, so pages of them cost 12."""

    def __init__(self) -> None:
        self._pages: dict[int, list[T | None]] = {}

    def __iter__(self) -> Iterator[T]:
        return (item for page in self._pages.values() for item in page if item is not None)

    def get(self, id: int) -> T | None:
        page = self._pages.get(id // _PAGE)
        return page[id % _PAGE] if page else None

    def add(self, id: int, item: T) -> None:
        page = self._pages.get(id // _PAGE)
        if page is None:
            page = self._pages[id // _PAGE] = [None] * _PAGE
        page[id % _PAGE] = item

    def remove(self, id: int) -> None:
        page = self._pages[id // _PAGE]
        page[id % _PAGE] = None
        if not any(page):
            del self._pages[id // _PAGE]
