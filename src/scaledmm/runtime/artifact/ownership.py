"""Which files of a folder a compile wrote. A name proves nothing: the user may have put another file in its place."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from scaledmm.core import documents
from scaledmm.errors import InputError
from scaledmm.runtime.artifact import safetensors
from scaledmm.runtime.artifact.manifest import FORMAT, ID_KEY, MANIFEST, MODULE, WEIGHTS, compile_id, is_plain_name

_MARKS = {WEIGHTS: f'"{ID_KEY}"'.encode(), MANIFEST: f'"format": "{FORMAT}"'.encode()}
_MARK_BYTES = 64  # a mark is this near the start, so a file that was cut short keeps it


def listed(manifest: Path) -> dict[str, Any]:
    """The hashes in a manifest, by file name. It may be damaged, or of another format version."""
    with contextlib.suppress(InputError):
        document = documents.read_json(manifest)
        if document.get("format") == FORMAT and isinstance(files := document.get("files"), dict):
            entries = {name: file for name, file in files.items() if is_plain_name(name) and isinstance(file, dict)}
            return {name: file.get("sha256") for name, file in entries.items()}
    return {}


def compiled_files(folder: Path, *manifests: Path) -> set[str]:
    """The files in `folder` that are as one of these manifests says, or that bear a compile's own mark."""
    records = [listed(manifest) for manifest in manifests]
    contents = {}
    for name in {MANIFEST, MODULE, WEIGHTS}.union(*records):
        with contextlib.suppress(InputError):
            if not (folder / name).is_symlink():
                contents[name] = safetensors.map_file(folder / name)
    ours = {name for name, mark in _MARKS.items() if mark in contents.get(name, b"")[:_MARK_BYTES]}
    if WEIGHTS in ours and _was_saved_by_another_tool(contents[WEIGHTS]):
        ours.remove(WEIGHTS)
    if MANIFEST in contents and listed(folder / MANIFEST):  # an editor may have saved it again
        ours.add(MANIFEST)
    for name in contents.keys() - _MARKS.keys():
        digest = hashlib.sha256(contents[name]).hexdigest()
        recorded = any(record.get(name) == digest for record in records)
        if recorded or (name == MODULE and WEIGHTS in ours and _is_compiled_with(digest, contents[WEIGHTS])):
            ours.add(name)
    return ours | {name for name, found in contents.items() if ours and not len(found)}


def _was_saved_by_another_tool(weights: safetensors.Contents) -> bool:
    """Edited weights keep the mark if they were saved with their metadata. But the header is then laid out anew."""
    try:
        archive = safetensors.parse(weights, WEIGHTS)
    except InputError:
        return False
    return safetensors.header(archive.tensors, archive.metadata) != weights[: archive.data_offset]


def _is_compiled_with(module_sha256: str, weights: safetensors.Contents) -> bool:
    """Tells a module whose manifest is lost."""
    try:
        archive = safetensors.parse(weights, WEIGHTS)
    except InputError:
        return False
    data_sha256 = hashlib.sha256(memoryview(weights)[archive.data_offset :]).hexdigest()
    return archive.metadata.get(ID_KEY) == compile_id(module_sha256, data_sha256)
