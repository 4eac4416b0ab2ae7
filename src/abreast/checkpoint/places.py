"""Where checkpoints lie: a path, or an fsspec URL. Any rank can write and read files there.

Retries and credentials are the storage library's affair. What it raises leaves here as an
`OSError` whose text holds no secret.
"""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeAlias, cast
from urllib.parse import unquote

from abreast.errors import ConfigError

_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+:/")
_LOCAL = re.compile(r"(file|local)://")
_PASSWORD = re.compile(
    r"(?<=://)[^/@:\s]*:(?!\d+/)([^@\s]*)@|(?:(?<=http://)|(?<=https://))([^/@\s]+)@"
)
_QUERY = re.compile(r"(://[^?\s]*)\?([^\s\"']*)")
_PUBLIC_OPTION = re.compile(r"endpoint|region|host|profile|project|mode|account_name", re.I)
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|_KEY|CONNECTION_STRING")
_SHORTEST_SECRET = 4


class Unreachable(OSError):
    """A store gave no proper answer, which says nothing of what it holds."""


class _Store:
    """A URL as it was given. Nothing is imported or connected until a rank uses it."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options = url, dict(options)
        self.shown = _without_credentials(url).rstrip("/")

    @cached_property
    def opened(self) -> tuple[Any, str]:
        """The file system, and the directory's path in it."""
        from fsspec.core import url_to_fs
        from fsspec.implementations.cached import CachingFileSystem

        system, root = url_to_fs(self.url, **self.options)
        while isinstance(system, CachingFileSystem):  # It would show what has been replaced.
            system = system.fs
        return system, root.rstrip("/")

    @contextmanager
    def asking(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            failure: OSError = FileNotFoundError(errno.ENOENT, self._describe(error))
        except Exception as error:
            failure = Unreachable(errno.EIO, self._describe(error))
        else:
            return
        try:
            raise failure from None
        finally:
            failure.__context__ = None

    def _describe(self, error: Exception) -> str:
        text = _without_credentials(
            f"{type(error).__name__}: {error}".replace(self.url, self.shown)
        )
        in_url = [part for found in _PASSWORD.findall(self.url) for part in found]
        in_url += [query for _, query in _QUERY.findall(self.url)]
        variables = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
        secrets = {*in_url, *map(unquote, in_url), *variables, *_secrets_in(self.options)}
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        return text.rstrip(". ")


class Url:
    """A file or a folder in a store, with the few methods of `Path` that checkpoints need.

    It prints without credentials, and another rank receives only that text.
    """

    def __init__(self, store: _Store, parts: tuple[str, ...] = ()) -> None:
        self._store, self._parts = store, parts

    def __truediv__(self, name: str) -> Url:
        return Url(self._store, (*self._parts, name))

    def __str__(self) -> str:
        return "/".join((self._store.shown, *self._parts))

    __repr__ = __str__

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __hash__(self) -> int:
        return hash(str(self))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Url) or str(other) != str(self):
            return False
        return other._store.options == self._store.options

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    def iterdir(self) -> list[Url]:
        """Return what is in it now. A folder that is missing is one that is empty."""
        with suppress(FileNotFoundError), self._asking() as (system, path):
            paths = (found.rstrip("/") for found in system.ls(path, detail=False))
            # A store may list the object that stands for the folder itself.
            return [self / found.rpartition("/")[2] for found in paths if found != path]
        return []

    def folders(self) -> list[str]:
        """Return the names of the folders in it."""
        with suppress(FileNotFoundError), self._asking() as (system, path):
            paths = (f["name"] for f in system.ls(path, detail=True) if f["type"] == "directory")
            return [found.rstrip("/").rpartition("/")[2] for found in paths]
        return []

    def files(self) -> list[str]:
        """Return the paths of all files in it, at any depth, relative to it."""
        with suppress(FileNotFoundError), self._asking() as (system, path):
            inside = (found.removeprefix(path).strip("/") for found in system.find(path))
            return [name for name in inside if name]
        return []

    def modified(self) -> float:
        """Return when it was written, in seconds on the store's clock."""
        with self._asking() as (system, path):
            return float(system.modified(path).timestamp())

    def read_bytes(self) -> bytes:
        with self._asking() as (system, path):
            return bytes(system.cat_file(path))

    def write_bytes(self, data: bytes) -> None:
        with self.create() as file:
            file.write(data)

    def open(self, mode: str) -> IO[bytes]:
        assert mode == "rb"
        with self._asking() as (system, path):
            return cast("IO[bytes]", _File(self._store, system.open(path, "rb")))

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        with self._asking() as (system, path):
            try:
                file = system.open(path, "wb")
            except FileNotFoundError:  # It has real folders. No bucket is ever made.
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
                file = system.open(path, "wb")
        try:
            yield cast("IO[bytes]", _File(self._store, file))
        except BaseException:
            with suppress(Exception):  # Or the parts that were sent would stay, unseen.
                file.discard()
            with suppress(Exception):
                file.close()
            raise
        with self._store.asking():
            file.close()

    def copy_to(self, target: Url) -> None:
        with self._asking() as (system, path), suppress(NotImplementedError, FileNotFoundError):
            system.cp_file(path, target._path())
            return
        with self.open("rb") as source, target.create() as copy:
            while block := source.read(2**23):
                copy.write(block)

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError), self._asking() as (system, path):
            system.rm_file(path)

    def rmdir(self) -> None:
        """In most stores, a folder has gone with its last file."""
        with suppress(OSError), self._asking() as (system, path):
            system.rmdir(path)

    def _path(self) -> str:
        return "/".join((self._store.opened[1], *self._parts))

    @contextmanager
    def _asking(self) -> Iterator[tuple[Any, str]]:
        with self._store.asking():
            system = self._store.opened[0]
            system.invalidate_cache()  # Other ranks and jobs write there too.
            yield system, self._path()


class _File:
    """A file in a store, whose methods raise as the store's do."""

    def __init__(self, store: _Store, file: Any) -> None:
        self._store, self._file = store, file

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._file, name)
        return self._store.asking()(found) if callable(found) else found

    def __enter__(self) -> _File:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


Place: TypeAlias = Path | Url


def locate(directory: object, storage_options: object = None) -> Place:
    """Return the place that the user has named, without touching it."""
    text = os.fspath(directory) if isinstance(directory, (str, os.PathLike)) else None
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(
            "directory must be a path or a URL, such as 'runs/a' or 's3://bucket/runs/a', not "
            f"{_without_credentials(repr(directory))}."
        )
    options = {} if storage_options is None else storage_options
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        raise ConfigError(
            "storage_options must be a dict of the storage library's arguments, such as "
            f"{{'profile': 'training'}}, not a {type(options).__name__}."
        )
    if not (url := _URL.match(text)):
        if options:
            raise ConfigError(f"storage_options are for a URL, and {text!r} is a path.")
        return Path(text)
    if not isinstance(directory, str) or not text.startswith("/", url.end()):
        raise ConfigError(
            f"{url[0]}... is a URL with a slash missing, as `Path` leaves it. Pass a string, such "
            f"as '{url[0]}/bucket/runs/a'."
        )
    if local := _LOCAL.match(text):
        return Path(text[local.end() :])
    return Url(_Store(text, options))


def for_the_user(place: Place | str) -> Path | str:
    return place if isinstance(place, Path) else str(place)


@contextmanager
def create(place: Place) -> Iterator[IO[bytes]]:
    """Write a new file, which is durable once the block has ended."""
    if isinstance(place, Url):
        with place.create() as upload:
            yield upload
        return
    with open(place, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Place) -> None:
    """Make the names in `folder` last through a power cut."""
    if isinstance(folder, Url) or not hasattr(os, "O_DIRECTORY"):  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no such step.
            raise
    finally:
        os.close(descriptor)


def _without_credentials(text: str) -> str:
    """
    >>> _without_credentials("sftp://me:a/b@host/runs?sig=x"), _without_credentials("abfs://c@d/e")
    ('sftp://host/runs', 'abfs://c@d/e')
    """
    return _QUERY.sub(r"\1", _PASSWORD.sub("", text))


def _secrets_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            if not _PUBLIC_OPTION.search(str(name)):
                yield from _secrets_in(inner)
    elif isinstance(value, (list, tuple)):
        for inner in value:
            yield from _secrets_in(inner)
