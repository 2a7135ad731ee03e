"""The messages for damage that several formats can suffer."""

from tensorctl_engine.core.errors import FileError


class UnknownFormatError(FileError):
    """A file that is not damaged as far as we can tell, but is in no format that we read."""


def damaged(file: str, cause: str) -> FileError:
    return FileError(f"{file} is damaged: {cause}; download or save it again")


def cut_off(file: str, missing: int | None, where: str) -> FileError:
    """`missing` is in bytes, or None where the part that would tell is itself gone."""
    amount = "it ends" if missing is None else f"{_bytes(missing)} missing,"
    return FileError(f"{file} is cut off: {amount} {where}; download or save it again")


def spare_bytes(file: str, count: int) -> FileError:
    return FileError(
        f"{file} has spare bytes: {_bytes(count)} left after its last tensor; "
        "it was appended to or written over a longer file, so save it again"
    )


def _bytes(count: int) -> str:
    return "1 byte is" if count == 1 else f"{count:,} bytes are"
