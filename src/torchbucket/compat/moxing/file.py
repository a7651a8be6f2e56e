"""`mox.file`: local paths and OBS URLs alike. Here `s3://` means OBS."""

from torchbucket._errors import CopyError, NotFoundError, StoreError, UnavailableError
from torchbucket.compat.moxing._access import set_auth
from torchbucket.compat.moxing._contents import File, append, append_remote, read, write
from torchbucket.compat.moxing._folders import (
    exists,
    get_size,
    glob,
    is_directory,
    list_directory,
    make_dirs,
    mk_dir,
    scan_dir,
    stat,
    walk,
)
from torchbucket.compat.moxing._moving import copy, copy_parallel, remove, rename
from torchbucket.compat.moxing._shift import shift

MoxFileNameDuplicateException = CopyError
MoxFileNotExistsException = NotFoundError
MoxFileReadException = UnavailableError
MoxFileRespException = StoreError

__all__ = [
    "File", "MoxFileNameDuplicateException", "MoxFileNotExistsException", "MoxFileReadException",
    "MoxFileRespException", "append", "append_remote", "copy", "copy_parallel", "exists",
    "get_size", "glob", "is_directory", "list_directory", "make_dirs", "mk_dir", "read", "remove",
    "rename", "scan_dir", "set_auth", "shift", "stat", "walk", "write",
]  # fmt: skip
