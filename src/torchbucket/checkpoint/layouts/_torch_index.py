"""Where the tensors lie in a file of `torch.save`, so that they can be fetched all at once.

It takes states of dense tensors and plain data, and leaves all others to `torch.load`. Its
unpickler hands out only the few callables below. So it runs no code, and it is many times faster
than torch's safe one.
"""

from __future__ import annotations

import codecs
import collections
import io
import pickle
import sys
import zipfile
from typing import Any

import torch
from torch import Tensor

from torchbucket._errors import Error
from torchbucket._util.zip_layout import LOCAL_HEADER, LOCAL_MAGIC
from torchbucket.checkpoint.layouts._unread import Stored, Unread
from torchbucket.storage import Reader, Target

_STORAGES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexDouble": "complex128", "ComplexFloat": "complex64", "Untyped": "uint8",
}  # fmt: skip
_PLAIN: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "__builtin__.set": set,
    **{f"torch.{kind}Storage": getattr(torch, name) for kind, name in _STORAGES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
}
_HAS_DESCRIPTOR = 8  # a flag of a zip's entry


class Foreign:
    """Stands for an object of any other class, where only the tensors are wanted."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def extend(self, values: Any) -> None: ...


def index_torch_file(reader: Reader, device: Any, *, allow_foreign: bool = False) -> Unread | None:
    """The file's state with empty tensors, or None if it has to be left to `torch.load`.

    Args:
        device: For all tensors; None for those that they were saved from.
        allow_foreign: Put a `Foreign` in place of an object of another class.
    """
    try:
        if not reader.peek(4).startswith(LOCAL_MAGIC):
            return None
        with zipfile.ZipFile(reader) as archive:
            folder = archive.infolist()[0].filename.partition("/")[0]
            entries = {
                each.filename.removeprefix(f"{folder}/"): each for each in archive.infolist()
            }
            if any(each.compress_type or each.file_size > reader.size for each in entries.values()):
                return None
            order = archive.read(entries["byteorder"]) if "byteorder" in entries else b"little"
            if order.decode() != sys.byteorder or "constants.pkl" in entries:
                return None
            unpickler = _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])), encoding="utf-8")
            unpickler.begin(_places(entries, archive.start_dir), device, allow_foreign)
        return unpickler.finish(unpickler.load())
    except (Error, MemoryError):
        raise
    except Exception as error:  # an unpickler can answer a wrong file with any of them
        if isinstance(error.__context__, Error):  # zipfile hides any OSError
            raise error.__context__ from None
        return None
    finally:
        reader.seek(0)


def _places(entries: dict[str, zipfile.ZipInfo], end: int) -> dict[str, tuple[int, int, int]]:
    """Each entry's header, start and size.

    Only its own header tells where it starts, and that would cost a request each. So the start is
    worked out from the next entry's, and compared with the header once that has come with the rest.
    """
    ordered, places = sorted(entries.items(), key=lambda pair: pair[1].header_offset), {}
    ends = [*(entry.header_offset for _, entry in ordered[1:]), end]
    for (name, entry), stop in zip(ordered, ends, strict=True):
        header, size = entry.header_offset, entry.file_size
        if entry.flag_bits & _HAS_DESCRIPTOR and size:
            stop -= 24 if max(header, size) >= 0xFFFFFFFF else 16
        if not 0 <= header <= stop - size - LOCAL_HEADER.size:
            raise ValueError("its entries overlap")
        places[name] = header, stop - size, size
    return places


class _Unpickler(pickle.Unpickler):
    def begin(
        self, places: dict[str, tuple[int, int, int]], device: Any, allow_foreign: bool
    ) -> None:
        self._places, self._device, self._allow_foreign = places, device, allow_foreign
        self._stored: dict[str, Stored] = {}
        self._of_tensor: dict[int, Stored] = {}
        self._unclaimed = 0  # storages that no tensor has taken

    def finish(self, state: Any) -> Unread:
        if self._unclaimed and not self._allow_foreign:
            raise ValueError("the state holds a bare storage")
        places = [self._places[f"data/{key}"] for key in self._stored]
        size, heads = LOCAL_HEADER.size, memoryview(bytearray(LOCAL_HEADER.size * len(places)))
        extra = [
            Target(at, at + size, heads[n * size :][:size]) for n, (at, *_) in enumerate(places)
        ]

        def check() -> bool:
            found = zip(places, LOCAL_HEADER.iter_unpack(heads) if places else (), strict=True)
            return all(
                head[0] == LOCAL_MAGIC and (at + size + sum(head[-2:]) == start or not length)
                for (at, start, length), head in found
            )

        stored, self._stored, self._of_tensor = list(self._stored.values()), {}, {}
        self.memo.clear()
        return Unread(state, stored, extra, check)

    def find_class(self, module: str, name: str) -> Any:
        """Functions are made anew, since a pickle can set the attributes of what it is given."""
        path = f"{module}.{name}"
        if path == "torch._utils._rebuild_tensor_v2":
            return lambda kept, *place: self._tensor(*kept, *place)
        if path == "torch._utils._rebuild_tensor_v3":
            return lambda kept, *place: self._tensor(kept[0], place[5], *place[:5], *place[6:])
        if path == "torch._utils._rebuild_parameter":
            return lambda data, requires_grad, hooks: self._parameter(data, requires_grad)
        if path == "_codecs.encode":  # how this protocol spells bytes
            return lambda text, encoding: codecs.encode(text, {"latin1": "latin1"}[encoding])
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return (
            _PLAIN.get(path, type("Foreign", (Foreign,), {}))
            if self._allow_foreign
            else _PLAIN[path]
        )

    def persistent_load(self, saved: Any) -> Any:
        _, dtype, key, location, _ = saved
        if key not in self._stored:
            _, start, size = self._places[f"data/{key}"]
            device = torch.device(self._device or location)
            if device.type not in ("cpu", "cuda", "meta"):
                raise ValueError("torch knows better how to put a tensor there")
            self._stored[key] = Stored(start, torch.empty(size, dtype=torch.uint8, device=device))
        self._unclaimed += 1
        return key, dtype

    def _tensor(
        self,
        key: str,
        dtype: Any,
        offset: int,
        shape: Any,
        strides: Any,
        is_trained: bool,
        hooks: Any,
    ) -> Tensor:
        stored, self._unclaimed = self._stored[key], self._unclaimed - 1
        tensor = torch.empty(0, dtype=dtype, device=stored.data.device)
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if hooks or (all(shape) and (last + 1) * tensor.element_size() > len(stored.data)):
            raise ValueError("a tensor does not fit its storage")
        tensor.set_(stored.data.untyped_storage(), offset, shape, strides)
        stored.users.append(tensor.requires_grad_(is_trained))
        self._of_tensor[id(tensor)] = stored
        return tensor

    def _parameter(self, data: Tensor, requires_grad: bool) -> Any:
        if isinstance(data, Foreign):
            return data
        users = self._of_tensor[id(data)].users
        users[:] = [
            *(user for user in users if user is not data),
            torch.nn.Parameter(data, requires_grad),
        ]
        return users[-1]
