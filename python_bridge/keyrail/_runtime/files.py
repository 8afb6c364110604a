"""Writing a file all or nothing."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def require_regular(status: os.stat_result, path: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a regular file")


@contextmanager
def replacing(path: str) -> Iterator[str]:
    """Gives the name of a file that takes the place of `path` if the block succeeds."""
    try:
        with _beside(path) as temporary:
            yield temporary
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


@contextmanager
def _beside(path: str) -> Iterator[str]:
    target, permissions = os.path.realpath(path), None
    with suppress(FileNotFoundError):
        old = os.stat(target)
        require_regular(old, path)
        if not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        permissions = old.st_mode & 0o777
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".keyrail-{os.urandom(8).hex()}.tmp")
    try:
        mode = 0o666 if permissions is None else 0o600
        os.close(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
        if permissions is None:
            permissions = os.stat(temporary).st_mode & 0o777  # What the umask allows.
        yield temporary
        _sync(temporary)
        with suppress(PermissionError):  # Not every file system has permissions.
            os.chmod(temporary, permissions)
        os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    with suppress(OSError):  # Either way the path holds a whole file.
        _sync(folder)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
