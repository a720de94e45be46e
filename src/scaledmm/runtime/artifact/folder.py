"""A compiled model on disk: writing it, and opening it with every file checked."""

from __future__ import annotations

import functools
import hashlib
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from scaledmm.core import documents, versions
from scaledmm.core.signature import Function, TensorSpec
from scaledmm.core.weights import Weight
from scaledmm.errors import InputError
from scaledmm.runtime.artifact import manifest, ownership, safetensors, staging
from scaledmm.runtime.artifact.manifest import (
    MANIFEST,
    MODULE,
    PROGRAM,
    SUGGESTION,
    WEIGHTS,
    File,
    Manifest,
    Requirements,
)
from scaledmm.targets import Target

PARAMETER_SCOPE = "model"


@dataclass
class Folder:
    """An opened folder. It stays whole if its files are replaced or deleted: the weights are mapped, the rest read."""

    path: Path
    manifest: Manifest
    contents: dict[str, safetensors.Contents]  # by file name, for all but the manifest
    weights: safetensors.Archive
    weights_file: BinaryIO

    def __post_init__(self) -> None:
        weakref.finalize(self, self.weights_file.close)
        self._sound = os.fstat(self.weights_file.fileno())

    @property
    def weights_path(self) -> str:
        """A name for the weights that lasts as long as this object, whatever happens to the folder."""
        return f"/dev/fd/{self.weights_file.fileno()}"

    def check_weights(self) -> None:
        """Reads every weight, which opening does not."""
        data = memoryview(self.contents[WEIGHTS])[self.weights.data_offset :]
        if _sha256(data) != self.manifest.files[WEIGHTS].sha256:
            raise InputError(f"{self.path / WEIGHTS} is damaged: its hash is not the manifest's; {SUGGESTION}")

    def check_not_overwritten(self) -> None:
        """A write in place, as by `cp`, shows through the map. This reads the weights only if their times moved."""
        now, sound = os.fstat(self.weights_file.fileno()), self._sound
        same_change = now.st_ctime_ns == sound.st_ctime_ns or not now.st_nlink  # deleting a file moves that time
        if same_change and (now.st_size, now.st_mtime_ns) == (sound.st_size, sound.st_mtime_ns):
            return
        data = memoryview(self.contents[WEIGHTS])[self.weights.data_offset :]
        if now.st_size != sound.st_size or _sha256(data) != self.manifest.files[WEIGHTS].sha256:
            raise InputError(
                f"{self.path / WEIGHTS} was overwritten after the model was loaded; load it again, and replace a "
                "model that is in use with `save` or `mv`"
            )
        self._sound = now

    def copy_to(self, destination: Path) -> None:
        self.check_not_overwritten()
        with staging.replacing_model(destination, [*self.contents, MANIFEST]) as stage:
            for name, contents in self.contents.items():
                (stage / name).write_bytes(contents)
            (stage / MANIFEST).write_text(self.manifest.text())


def as_path(path: object) -> Path:
    """A user's name for a folder or a file."""
    if not isinstance(path, str | os.PathLike) or not str(path) or "\0" in str(path):
        raise InputError(f"expected a path, not {path!r:.80}")
    return Path(path)


def is_model(path: Path) -> bool:
    """Whether `path` is meant as a compiled folder, whole or not."""
    module, record, weights = (staging.current(path, name).exists() for name in (MODULE, MANIFEST, WEIGHTS))
    return module or (record and weights)


def is_stopped(path: Path) -> bool:
    """Whether `path` is the folder of a compile that stopped after a stage."""
    return PROGRAM in ownership.listed(staging.current(path, MANIFEST))


def write(
    folder: Path,
    module: Callable[[], safetensors.Contents],
    weights: Mapping[str, Weight],
    functions: Mapping[str, Function],
    target: Target,
    extra_files: Mapping[str, Path] = {},
    calls: Sequence[dict[str, Any]] = (),
    state: Sequence[TensorSpec] = (),
    launches: Mapping[str, manifest.Launch] = {},
) -> None:
    """Replaces an earlier model in `folder`, and keeps every other file. A failure changes nothing.

    `module` is called once the weights are written, so that it can be compiled meanwhile.
    """
    assert all(map(manifest.is_plain_name, extra_files)) and not {MANIFEST, MODULE, WEIGHTS} & extra_files.keys()
    with staging.replacing_model(Path(folder), [MODULE, *extra_files, WEIGHTS, MANIFEST]) as stage:
        module_file = functools.cache(lambda: write_file(stage / MODULE, [module()]))
        copied = {name: write_file(stage / name, [safetensors.map_file(path)]) for name, path in extra_files.items()}
        weights_file, compile_id, header = write_weights(stage / WEIGHTS, weights, module_file)
        files = {MODULE: module_file(), **copied, WEIGHTS: weights_file}
        needs = Requirements(target.name, cast("Any", target.backend), tuple(sorted(target.features)))
        interface = dict(functions), tuple(calls), tuple(state), dict(launches)
        record = Manifest(compile_id, needs, versions.installed(), files, _sha256(header), *interface)
        (stage / MANIFEST).write_text(record.text())


def write_weights(path: Path, weights: Mapping[str, Weight], module: Callable[[], File]) -> tuple[File, str, bytes]:
    """Also gives the id that ties them to their module, and the header that holds it."""
    tensors = safetensors.aligned(weights)
    # The id depends on the data, so the header is written last, into the space left for it.
    space = len(safetensors.header(tensors, {manifest.ID_KEY: "0" * manifest.ID_LENGTH}))
    written = write_file(path, safetensors.data(tensors), start=space)
    compile_id = manifest.compile_id(module().sha256, written.sha256)
    header = safetensors.header(tensors, {manifest.ID_KEY: compile_id})
    with path.open("r+b") as file:
        file.write(header)
    return written, compile_id, header


def read(path: Path) -> Folder:
    """Checks everything but the weights' data. Needs no device, so it suits a model for another machine."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        state = "is not a folder" if os.path.lexists(path) else "does not exist"
        raise InputError(f"{path} {state}; give a folder that `scaledmm compile` or `save` wrote")
    with staging.locked(path, exclusive=False):
        place = functools.partial(staging.current, path)
        if not os.path.lexists(place(MANIFEST)):
            raise InputError(f"{path} has no {MANIFEST}; give a folder that `scaledmm compile` or `save` wrote")
        record = manifest.read(place(MANIFEST))
        try:
            contents = {name: safetensors.map_file(place(name)) for name in record.files}
        except InputError as error:
            raise InputError(f"{error}; {SUGGESTION}") from None
        for name in sorted(record.files.keys() - {WEIGHTS}):
            contents[name] = bytes(contents[name])
            _check_file(path / name, contents[name], record.files[name])
        weights = _checked_weights(path / WEIGHTS, contents[WEIGHTS], record)
        return Folder(path, record, contents, weights, documents.open_file(place(WEIGHTS)))


def _check_file(path: Path, contents: safetensors.Contents, file: File) -> None:
    if len(contents) != file.size or _sha256(contents) != file.sha256:
        size = f"it has {len(contents):,} bytes, not {file.size:,}"
        fault = size if len(contents) != file.size else "its hash is not the manifest's"
        raise InputError(f"{path} is cut short, altered or from another compile: {fault}; {SUGGESTION}")


def _checked_weights(path: Path, contents: safetensors.Contents, record: Manifest) -> safetensors.Archive:
    archive = safetensors.parse(contents, str(path))
    if archive.metadata.get(manifest.ID_KEY) != record.compile_id:
        raise InputError(f"{path} is from another compile than {MANIFEST} and {MODULE}; {SUGGESTION}")
    if _sha256(contents[: archive.data_offset]) != record.weights_header_sha256:
        raise InputError(f"the header of {path} was altered; {SUGGESTION}")
    return archive


def write_file(path: Path, pieces: Iterable[Any], start: int = 0) -> File:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        file.seek(start)
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        return File(file.tell(), digest.hexdigest())


def _sha256(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()
