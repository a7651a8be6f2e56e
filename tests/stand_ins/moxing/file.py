"""The documented calls of `mox.file` that we use, over a local folder."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

ROOT = os.environ["STAND_IN_ROOT"] + "/"


def _path(url):
    return Path(url.replace("obs://", ROOT))


def exists(url):
    return _path(url).exists()


class MoxFileNotExistsException(Exception):
    pass


def stat(url):
    if not exists(url):
        raise MoxFileNotExistsException(url)
    status = _path(url).stat()
    return SimpleNamespace(
        length=status.st_size, mtime_nsec=status.st_mtime_ns, is_directory=_path(url).is_dir()
    )


def walk(url):
    for folder, inner, names in os.walk(_path(url)):
        yield folder.replace(ROOT, "obs://"), inner, names


def copy(src_url, dst_url):
    _path(dst_url).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(_path(src_url), _path(dst_url))


def write(url, data, binary=False):
    _path(url).parent.mkdir(parents=True, exist_ok=True)
    _path(url).write_bytes(data if binary else data.encode())


def remove(url):
    _path(url).unlink()


def copy_parallel(src_url, dst_url):
    shutil.copytree(_path(src_url), _path(dst_url), dirs_exist_ok=True)
