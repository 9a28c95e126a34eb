"""Reads a pickle as data. No module is imported and no callable from the file is called."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, ClassVar

from ckpt.errors import CkptError, damaged, truncated
from ckpt.formats import dtypes, limits

_STORAGE_DTYPES = {
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
}
# Nothing would run here anyway. These are named because torch.load elsewhere would run them.
_HOSTILE_MODULES = frozenset(
    """
    _posixsubprocess _socket asyncio bdb code commands ctypes http httplib importlib marshal
    multiprocessing nt os pdb pickle _pickle pip posix pty requests runpy shutil socket
    subprocess sys timeit urllib webbrowser
    """.split()
)
_HOSTILE_BUILTINS = frozenset(
    """
    __import__ apply breakpoint compile eval exec execfile open
    """.split()
)


@dataclass(frozen=True)
class Global:
    """The name of a class or function, in its place."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


_REBUILD_WRAPPER = Global("torch._utils", "_rebuild_wrapper_subclass")


@dataclass(eq=False)
class Inert:
    """An object of a class that we do not know: what would have built it, as plain data."""

    maker: Any
    arguments: Any
    state: Any = None
    items: list[Any] = field(default_factory=list)

    def append(self, item: Any) -> None:
        self.items.append(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: dtypes.DType
    elements: int


@dataclass(frozen=True)
class TensorView:
    storage: Storage
    dtype: dtypes.DType
    offset: int  # in elements, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def load(
    path: Path, file: IO[bytes], storages: dict[str, Storage], reads: int = limits.PICKLE_READS
) -> Any:
    """The next pickle in `file`. The storages that it refers to are added to `storages`."""
    try:
        return _DataUnpickler(path, _Capped(path, file, reads), storages).load()
    except CkptError:
        raise
    except EOFError:
        raise truncated(path, "ends in the middle of its pickle") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise damaged(path, f"its pickle cannot be read ({type(error).__name__})") from None


class _Capped:
    """A file that refuses to give more than the limit on pickles, before allocating it."""

    def __init__(self, path: Path, file: IO[bytes], reads: int) -> None:
        self._path, self._file, self._taken = path, file, 0
        self._reads, self._most_reads = 0, reads

    def read(self, length: int) -> bytes:
        self._taken += length
        self._reads += 1
        if self._taken > limits.PICKLE_BYTES or self._reads > self._most_reads:
            limits.check(self._path, "bytes in a pickle", self._taken, limits.PICKLE_BYTES)
            limits.check(self._path, "steps in a pickle", self._reads, self._most_reads)
        data = self._file.read(length)
        if len(data) < length:
            raise EOFError
        return data

    def readline(self) -> bytes:
        line = self._file.readline(4096)
        self._taken += len(line)
        if len(line) < 4096 and not line.endswith(b"\n"):
            raise EOFError
        return line


# The Python unpickler, not the C one: only here can the opcodes that call things be replaced.
class _DataUnpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, path: Path, file: _Capped, storages: dict[str, Storage]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self._path = path
        self._storages = storages
        self._tuples_inside: dict[int, tuple[int, object]] = {}

    def find_class(self, module: str, name: str) -> Global:
        package = module.partition(".")[0]
        builtin = package in ("builtins", "__builtin__")
        if package in _HOSTILE_MODULES or (builtin and name.split(".")[0] in _HOSTILE_BUILTINS):
            raise CkptError(
                "pickle-unsafe",
                f"{self._path} would call {module}.{name} if torch loaded it. Nothing was run.",
                "Do not load this file. Ask its author for safetensors.",
            )
        return Global(module, name)

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] != "storage":
            return pid[1]  # a legacy file's record of a module class
        _, kind, key, _, elements, *view = pid
        if any(view) or not is_size(elements) or not isinstance(key, str | int):
            raise ValueError("unreadable storage")
        storage = Storage(str(key), dtypes.BY_NAME[_STORAGE_DTYPES[kind.name]], elements)
        return self._storages.setdefault(storage.key, storage)

    def _instantiate(self, maker: Any, arguments: Any) -> None:
        self.stack.append(_call(maker, arguments))

    def _reduce(self) -> None:
        arguments = self.stack.pop()
        self._instantiate(self.stack.pop(), arguments)

    def _reduce_with_keywords(self) -> None:
        self.stack.pop()
        self._reduce()

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Inert):
            self.stack[-1].state = state

    def _bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    def _weigh_tuple(self) -> None:
        """Refuse a tuple whose hash would crash Python by its depth, or take for ever."""
        made, known = self.stack[-1], self._tuples_inside
        inside = sum(1 + known.get(id(each), (0,))[0] for each in made if type(each) is tuple)
        if inside:
            limits.check(self._path, "tuples in a tuple", inside, limits.NESTED_TUPLES)
            known[id(made)] = inside, made

    dispatch[pickle.REDUCE[0]] = dispatch[pickle.NEWOBJ[0]] = _reduce
    dispatch[pickle.NEWOBJ_EX[0]] = _reduce_with_keywords
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray


def _then_weighed(build: Callable[[Any], None]) -> Callable[[Any], None]:
    def instruction(unpickler: _DataUnpickler) -> None:
        build(unpickler)
        unpickler._weigh_tuple()

    return instruction


for (_code,) in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
    _DataUnpickler.dispatch[_code] = _then_weighed(_DataUnpickler.dispatch[_code])


def _call(maker: Any, arguments: Any) -> Any:
    """What `maker(*arguments)` stands for, for the few makers that a state dict needs."""
    match str(maker) if isinstance(maker, Global) else None:
        case "collections.OrderedDict":
            return dict(*arguments)
        case "torch.Size":
            return tuple(map(operator.index, *arguments))
        case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
            return _view(arguments[0].dtype, *arguments[:4])
        case "torch._utils._rebuild_tensor_v3":
            return _view(dtypes.BY_NAME[arguments[6].name], *arguments[:4])
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
            return arguments[0]
        case "torch._tensor._rebuild_from_type_v2":
            made = _call(arguments[0], arguments[2])
            if isinstance(made, Inert):
                made.state = arguments[3]
            return made
    return Inert(maker, arguments)


def tensor_subclass(saved: Any) -> str | None:
    """The name of the class, if this is a tensor that wraps others, as a DTensor does."""
    is_wrapper = isinstance(saved, Inert) and saved.maker == _REBUILD_WRAPPER
    is_wrapper = is_wrapper and isinstance(saved.arguments, tuple)
    wrapper = next(iter(saved.arguments), None) if is_wrapper else None
    return wrapper.name if isinstance(wrapper, Global) else None


def _view(dtype: dtypes.DType, storage: Any, offset: Any, shape: Any, strides: Any) -> TensorView:
    plausible = isinstance(storage, Storage) and len(shape) == len(strides) <= limits.DIMENSIONS
    if not plausible or not all(map(is_size, (offset, *shape, *strides))):
        raise ValueError("impossible tensor")
    return TensorView(storage, dtype, offset, tuple(shape), tuple(strides))


def is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63
