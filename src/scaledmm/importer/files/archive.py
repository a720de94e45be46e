"""Reads a `.pt2` archive as data. PyTorch's own reader unpickles anything, and loads the machine code that it finds."""

from __future__ import annotations

import dataclasses
import importlib
import io
import pickle
import re
import threading
import zipfile
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from scaledmm.importer.files import vetting
from scaledmm.importer.files.vetting import UntrustedError

GRAPH = "models/model.json"
# Importing these registers torchao's ops, and allows its classes in the restricted unpickler.
_TORCHAO = "torchao.quantization", "torchao.float8", "torchao.prototype.mx_formats"
_LOADING_LOCK = threading.Lock()  # PyTorch keeps its deserialiser and the allowed classes in globals
_REFUSED_GLOBAL = re.compile(r"GLOBAL (\S+)")
_CHUNK_BYTES = 1 << 24


class Archive:
    """Each member is held to its checksum as it is read, which PyTorch does not do."""

    def __init__(self, members: zipfile.ZipFile) -> None:
        self._members = members
        self.names = {name.partition("/")[2]: name for name in members.namelist()}

    def read(self, name: str) -> bytes:
        return self._members.read(self.names[name])

    def program(self) -> ExportedProgram:
        """Other programs in the archive, and what AOTInductor compiled, are not read."""
        if (version := self.read("archive_version").decode()) != "0":
            raise ValueError(f"its archive has version {version}")
        text = self.read(GRAPH)
        if b"torch.ops.torchao." in text:
            importlib.import_module(_TORCHAO[0])
        graph = serialize._bytes_to_dataclass(schema.ExportedProgram, text)
        vetting.check(graph)
        with _LOADING_LOCK:
            weights, constants = self._tensors("weights"), self._tensors("constants")
            example = self._unpickled("data/sample_inputs/model.pt", None)
            if example is not None:
                vetting.check_example(example)
            return serialize.ExportedProgramDeserializer().deserialize(graph, weights, constants, example)

    def _tensors(self, kind: str) -> dict[str, torch.Tensor]:
        folder = f"data/{kind}"
        if f"{folder}/model.pt" in self.names:  # as PyTorch wrote them before 2.9
            tensors = dict(self._unpickled(f"{folder}/model.pt", {}))
        else:
            listing = serialize._bytes_to_dataclass(
                schema.PayloadConfig, self.read(f"{folder}/model_{kind}_config.json")
            )
            vetting.check(listing)
            storages: dict[str, torch.UntypedStorage] = {}
            tensors = {name: self._tensor(folder, entry, storages) for name, entry in listing.config.items()}
        for name, tensor in tensors.items():
            if not (isinstance(tensor, torch.Tensor) and isinstance(name, str) and vetting.is_attribute_path(name)):
                raise UntrustedError(f"a {type(tensor).__name__} named {name!r} among its {kind}")
        return tensors

    def _tensor(self, folder: str, entry: schema.PayloadMeta, storages: dict[str, torch.UntypedStorage]) -> Any:
        name, meta = f"{folder}/{entry.path_name}", entry.tensor_meta
        if meta is None:
            raise UntrustedError(f"the object {name}, which is no tensor")
        if entry.use_pickle:
            return self._unpickled(name, None)
        dtype, device = serialize.deserialize_scalar_type(meta.dtype), serialize.deserialize_device(meta.device)
        shape, strides = serialize.deserialize_size(meta.sizes), serialize.deserialize_stride(meta.strides)
        if device.type == "meta" or 0 in shape:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        else:
            if name not in storages:
                storages[name] = self._bytes(name).to(device).untyped_storage()
            whole = torch.empty(0, dtype=dtype, device=device).set_(storages[name])
            tensor = whole.as_strided(shape, strides, serialize.deserialize_storage_offset(meta.storage_offset))
        if entry.is_param:
            return torch.nn.Parameter(tensor, meta.requires_grad)
        return tensor.requires_grad_(meta.requires_grad)

    def _bytes(self, name: str) -> torch.Tensor:
        size = self._members.getinfo(self.names[name]).file_size
        if not size:
            raise ValueError(f"{name} was saved without its values, as a fake tensor is")
        data = torch.empty(size, dtype=torch.uint8)
        with self._members.open(self.names[name]) as member:
            for chunk in data.split(_CHUNK_BYTES):
                if member.readinto(chunk.numpy()) != len(chunk):  # type: ignore[attr-defined]
                    raise zipfile.BadZipFile(f"{name} ends early")
        return data

    def _unpickled(self, name: str, if_empty: Any) -> Any:
        if not (data := self.read(name)):
            return if_empty
        if b"ctorchao." in data:  # pickle's opcode for a global, and its package
            for module in _TORCHAO:
                importlib.import_module(module)
        try:
            with torch.serialization.safe_globals(_records_of_arguments()):
                value = torch.load(io.BytesIO(data), weights_only=True)
        except pickle.UnpicklingError as error:
            named = _REFUSED_GLOBAL.search(str(error))
            raise UntrustedError(f"a pickle of {named[1] if named else 'more than tensors'} in {name}") from None
        for leaf in pytree.tree_leaves(value):
            _check_attributes(leaf)
        return value


def _records_of_arguments() -> list[Any]:
    """The named tuples and dataclasses that this process has registered for export, and has not allowed already."""
    allowed = torch.serialization.get_safe_globals()
    kinds = [kind for kind in pytree.SUPPORTED_SERIALIZED_TYPES if isinstance(kind, type) and kind not in allowed]
    return [kind for kind in kinds if dataclasses.is_dataclass(kind) or pytree.is_namedtuple_class(kind)]


def _check_attributes(value: Any) -> None:
    """A pickle sets any attribute, and the class of a tensor lists names that tracing pastes into generated source."""
    if isinstance(value, torch.Tensor):
        for name, attribute in vars(value).items():
            if hasattr(type(value), name) or not name.isidentifier():
                raise UntrustedError(f"a {type(value).__name__} whose {name!r} is replaced")
            _check_attributes(attribute)
