"""The progress bar of a `map`."""


class MapProgress:
    def __init__(self, name: str, total: int | None) -> None:
        self._name, self._total = name, total
        self._failed = 0

    def __enter__(self) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(desc=self._name, total=self._total, unit=" tasks")

    def update(self, count: int, failed: bool, total: int | None) -> None:
        """`count` more tasks have ended. `total` is given once the input has been read to its end."""
        self._bar.total = total or self._total
        if failed:
            self._failed += count
            self._bar.set_postfix(failed=self._failed, refresh=False)
        self._bar.update(count)

    def __exit__(self, *_: object) -> None:
        self._bar.close()
