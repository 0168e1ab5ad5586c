"""The version check of every stored format."""

from fe._core.errors import DataError


def check_format(
    path: object,
    kind: str,
    version: object,
    newest: int,
    written_by: str | None = None,
    error: type[Exception] = DataError,
) -> None:
    """Refuse a file whose format is none of those that this fe reads.

    Args:
        path: The file's path or URI.
        kind: What it is, such as "checkpoint".
        version: The format that it states.
        newest: The format that this fe writes. It reads all from 1 up to that.
        written_by: The version of fe that wrote it, if it says so.
        error: What to raise.
    """
    if version not in range(1, newest + 1):
        source = f", from fe {written_by}" if written_by else ""
        raise error(
            f"{path} has {kind} format {version!r}{source}, but this fe reads formats up to {newest}. Upgrade fe."
        )
