"""Digests of a user's method and model, so that a changed one is not taken for a stored run.

A digest covers the values that an object holds, and the bytecode of the user's classes and
functions that it reaches through attributes, base classes, closures and global names. Bytecode is
what runs, even if its source file was edited after the import or does not exist. The code of
installed libraries is identified by its qualified name.
"""

import copyreg
import dis
import functools
import hashlib
import importlib.util
import itertools
import logging
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch_geometric.inspector import Inspector

from tar_ext.methods import Method

_DIGEST_LENGTH = 16
_PRIMITIVE_TYPES = (type(None), bool, int, float, complex, str, bytes, torch.dtype)
# These are libraries even when they are imported from a source checkout.
_FRAMEWORK_PACKAGES = frozenset({"tar_ext", "torch", "torch_geometric", *sys.stdlib_module_names})
_IGNORED_CLASS_ATTRIBUTES = frozenset(
    {"__doc__", "__module__", "__firstlineno__", "__dataclass_fields__", "__annotate_func__"}
    | {"__annotations__", "__annotations_cache__", "__slotnames__", "__abstractmethods__"}
    | {"__dict__", "__weakref__", "_abc_impl", "__repr__"}
)
# These hold counters and caches, which differ between two equal modules.
_IGNORED_TYPES = (logging.Logger, Inspector, RemovableHandle)
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_VARIABLE_STORES = ("STORE_GLOBAL", "STORE_DEREF")
# A variable on which a function only calls these is an output, such as a log, and not an input.
_OUTPUT_METHODS = ("append", "extend", "write")
_MISSING = object()


def compute_method_fingerprint(method: Method) -> str | None:
    """Returns the digest of a custom method, or None if `method` has none of the user's code."""
    hasher = _Hasher(type(method))
    hasher.add(method)
    return hasher.get_digest() if hasher.has_user_code else None


def compute_model_fingerprint(create_module: Callable[[], nn.Module]) -> str:
    """Returns the digest of the module that `create_module` builds, with its initial weights."""
    digests = set()
    for _ in range(2):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            module = create_module()
        hasher = _Hasher(type(module))
        hasher.add(module)
        digests.add(hasher.get_digest())
    if len(digests) == 1:
        return digests.pop()
    # The weights come from a generator other than torch's, so the code that draws them stands in.
    hasher = _Hasher(type(module), ignored_tensors=[*module.parameters(), *module.buffers()])
    hasher.add(module)
    hasher.add(create_module)
    return hasher.get_digest()


class _Hasher:
    """Hashes an object graph, independently of memory addresses, file paths and line numbers.

    Args:
        root_class: its package counts as the user's code even if it is installed.
        ignored_tensors: only their shapes are hashed.
    """

    def __init__(self, root_class: type, ignored_tensors: list[Tensor] | None = None) -> None:
        self.has_user_code = False
        self._hash = hashlib.sha256()
        self._root_package = _get_package(root_class.__module__)
        self._ignored_tensor_ids = {id(tensor) for tensor in ignored_tensors or ()}
        # Maps an id to its position and its object. The reference keeps the id from being reused.
        self._visited: dict[int, tuple[int, Any]] = {}

    def get_digest(self) -> str:
        return self._hash.hexdigest()[:_DIGEST_LENGTH]

    def add(self, root: Any) -> None:
        stack = [root]  # explicit, because an object graph can be deeper than the recursion limit
        while stack:
            value = stack.pop()
            if type(value) in _PRIMITIVE_TYPES:
                self._write(repr(value))
            elif type(value) is tuple:  # the interpreter may or may not share equal tuples
                self._write(f"tuple {len(value)}")
                stack.extend(value)
            elif id(value) in self._visited:
                self._write(f"reference {self._visited[id(value)][0]}")
            else:
                self._visited[id(value)] = (len(self._visited), value)
                stack.append(tuple(self._get_contents(value)))

    def _write(self, text: str) -> None:
        self._hash.update(text.encode(errors="backslashreplace") + b"\0")

    def _get_contents(self, value: Any) -> Iterator[Any]:
        """Yields the values that determine the behavior of `value`."""
        if isinstance(value, type):
            yield from self._get_class_contents(value)
        elif isinstance(value, FunctionType):
            yield from self._get_function_contents(value)
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_exceptiontable)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, ModuleType):
            yield value.__name__
            if self._is_user_module(value.__name__):
                yield tuple(item for item in vars(value).items() if not item[0].startswith("__"))
        elif isinstance(value, Tensor):
            yield from self._get_tensor_contents(value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield from (str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest())
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=repr)
        elif type(value) in (list, dict):
            yield from value.items() if isinstance(value, dict) else value
        else:
            yield type(value)
            yield from self._get_instance_contents(value)

    def _get_class_contents(self, cls: type) -> Iterator[Any]:
        yield cls.__name__
        if self._is_user_module(cls.__module__):
            self.has_user_code = True
            for name, value in sorted(vars(cls).items()):
                if name not in _IGNORED_CLASS_ATTRIBUTES:
                    yield name, value
            yield cls.__bases__
            return
        yield _get_package(cls.__module__)
        if issubclass(cls, Method | nn.Module):  # the user may have replaced a library's function
            for base in cls.__mro__:
                for name, value in vars(base).items():
                    if isinstance(value, FunctionType) and self._is_user_function(value):
                        yield name, value

    def _get_function_contents(self, function: FunctionType) -> Iterator[Any]:
        if not self._is_user_function(function):
            yield _get_package(function.__globals__["__name__"]), function.__qualname__
            # A library's decorator or function factory holds its arguments in a closure.
            for value in _get_closure(function).values():
                if callable(value) or type(value) in _PRIMITIVE_TYPES:
                    yield value
            return
        self.has_user_code = True
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield from self._get_variables(function)

    def _get_variables(self, function: FunctionType) -> Iterator[Any]:
        """Yields the global, enclosed and imported values that `function` reads."""
        variables = function.__globals__ | _get_closure(function)
        instructions = list(_get_instructions(function.__code__))
        # A variable that the function assigns, such as a call counter, changes during training.
        assigned_names = {
            instruction.argval
            for instruction in instructions
            if instruction.opname in _VARIABLE_STORES
        }
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname == "IMPORT_NAME":
                yield self._import_user_module(name, instructions[index - 2].argval, function)
            elif instruction.opname in _VARIABLE_LOADS and name not in assigned_names:
                following = itertools.islice(instructions, index + 1, None)
                yield _resolve_attributes(variables.get(name), following)

    def _import_user_module(self, name: str, level: Any, function: FunctionType) -> Any:
        """Returns the module of an import statement inside `function`, unless it is a library."""
        try:
            relative_name = "." * level + name
            name = importlib.util.resolve_name(relative_name, function.__globals__["__package__"])
        except (ImportError, KeyError, TypeError):
            pass  # an absolute import needs neither the level nor the package
        try:
            return importlib.import_module(name) if self._is_user_module(name) else None
        except (ImportError, ValueError):
            return None

    def _get_tensor_contents(self, tensor: Tensor) -> Iterator[Any]:
        if nn.parameter.is_lazy(tensor):
            return
        yield from (tuple(tensor.shape), tensor.dtype, tensor.requires_grad)
        if id(tensor) in self._ignored_tensor_ids or tensor.is_meta:
            return
        tensor = tensor.detach().cpu()
        if tensor.layout != torch.strided:
            tensor = tensor.to_sparse_coo().coalesce()
            yield from (tensor.indices(), tensor.values())
        else:
            flat_copy = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
            yield hashlib.sha256(flat_copy.view(torch.uint8).numpy().data).digest()

    def _get_instance_contents(self, value: Any) -> Iterator[Any]:
        if isinstance(value, torch.jit.ScriptModule):
            yield from (getattr(value, "code", None), *value.children(), *value.parameters())
        elif isinstance(value, nn.Module) and hasattr(value, "_orig_mod"):  # from torch.compile
            yield value._orig_mod
        elif isinstance(value, nn.Module | Method):
            for name, attribute in vars(value).items():
                if "_hooks" in name and isinstance(attribute, Mapping):
                    attribute = tuple(attribute.values())  # the keys come from a global counter
                yield name, attribute
        elif hasattr(value, "__wrapped__"):
            yield value.__wrapped__
        elif not isinstance(value, _IGNORED_TYPES):
            yield from _get_pickle_state(value)

    def _is_user_function(self, function: FunctionType) -> bool:
        # `functools.wraps` overwrites `__module__`, but not the globals.
        return self._is_user_module(function.__globals__.get("__name__", "__main__"))

    def _is_user_module(self, module_name: str) -> bool:
        package = _get_package(module_name)
        if package == "__main__":
            return True
        if package in _FRAMEWORK_PACKAGES:
            return False
        return package == self._root_package or not _is_installed(package)


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return False
    if spec is None:
        return False
    locations = spec.submodule_search_locations or [spec.origin or ""]
    directories = (
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
    )
    return all(location.startswith(directories) for location in locations)


def _get_closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # the variable is not assigned yet
            continue
    return values


def _get_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of `code` and of the functions that are nested in it."""
    for instruction in dis.get_instructions(code):
        if instruction.opname != "EXTENDED_ARG":
            yield instruction
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _get_instructions(constant)


def _resolve_attributes(value: Any, instructions: Iterator[dis.Instruction]) -> Any:
    """Narrows a variable to the attribute that is read, so that `args.lr` omits `args.seeds`."""
    for instruction in instructions:
        if instruction.opname != "LOAD_ATTR" or isinstance(value, type):
            break
        attribute = getattr(value, "__dict__", {}).get(instruction.argval, _MISSING)
        if attribute is _MISSING:
            return None if instruction.argval in _OUTPUT_METHODS else value
        value = attribute
    return value


def _get_pickle_state(value: Any) -> Iterator[Any]:
    """Yields what pickle would store, which includes the state of extension types."""
    reduce = copyreg.dispatch_table.get(type(value), lambda instance: instance.__reduce_ex__(4))
    try:
        state = reduce(value)
    except Exception:  # any object can raise anything here, as a lock or an open file does
        return
    if isinstance(state, str):
        yield state
        return
    for part in state[1:]:
        yield tuple(part) if isinstance(part, Iterator) else part
