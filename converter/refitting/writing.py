"""Writes the new model and its external data, whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import accumulate

from converter.errors import ConversionError, OutputError
from converter.interrupts import signals_deferred
from converter.paths import as_text, native
from converter.pipeline.staging import check_replaceable, move, prepare_to_replace, staging_folder
from converter.pipeline.stream import FileContents, Progress
from converter.reader import Model
from converter.reader.wire import Message
from converter.refitting.encoding import encoded, external, external_entries, packed
from converter.refitting.parting import Parted
from converter.refitting.places import Form, Place, Places
from converter.refitting.splicing import (
    Edit,
    Parts,
    Patch,
    field,
    literal,
    patches_for,
    rebuilt,
    size_of,
    spliced,
)
from converter.tensor import MappedFile, Stored, Tensor
from converter.tensor.origins import settle_watched
from converter.writers.files import open_output

_LARGEST_PROTOBUF = (1 << 31) - 1
# Runtimes map external data, which needs whole pages.
_ALIGNMENT = 1 << 12


def data_locations(model: Model, output: str) -> dict[str, str]:
    """The new name of each external data file. Under another name, a model must not share the old one's."""
    name, old = os.path.basename(output), list(dict.fromkeys(map(os.path.normpath, model.external_locations)))
    if name == os.path.basename(model.path or "") and not any(
        os.pardir in each.split(os.sep) for each in old
    ):
        return {location: location for location in model.external_locations}
    new = {each: f"{as_text(name)}{f'.{at}' if old[1:] else ''}.data" for at, each in enumerate(old, 1)}
    return {location: new[os.path.normpath(location)] for location in model.external_locations}


def output_paths(model: Model, output: str) -> list[str]:
    """The model comes last."""
    names = dict.fromkeys(map(os.path.normpath, data_locations(model, output).values()))
    return [*(os.path.join(os.path.dirname(output), native(name)) for name in names), output]


class _DataFile:
    def __init__(self, path: str) -> None:
        self.file = MappedFile.open(path)
        self.size = self.end = len(self.file.memory)
        self.patches: list[Patch] = []
        self.checksum = ""

    def append(self, tensor: Tensor) -> int:
        padding = -self.end % _ALIGNMENT
        self.patches.append(Patch(self.size, self.size, [literal(bytes(padding)), packed(tensor)]))
        self.end += padding + tensor.nbytes
        return self.end - tensor.nbytes


class NewFiles:
    """`new` has the changed tensors, in their stored types. `added` names those that the file gains."""

    def __init__(self, parted: Parted, new: Mapping[str, Tensor], output: str) -> None:
        self._parted, self._model, self._output = parted, parted.model, output
        self._readers = parted.merged(new)
        self.added = list(dict.fromkeys(self._readers.values()))
        self._new = {name: tensor for name, tensor in new.items() if name not in parted.copies}
        self._new |= {name: new.get(name) or parted.model.tensors[name] for name in self.added}
        self.changed = self._new.keys() & new.keys()
        self._locations = data_locations(parted.model, output)
        self._data_files: dict[str, _DataFile] = {}
        self._entries: dict[str, dict[str, str]] = {}
        self.paths = output_paths(parted.model, output)

    @contextmanager
    def staged(
        self, inputs: Sequence[str], force: bool, dry_run: bool, progress: Progress | None
    ) -> Iterator[str]:
        """Gives the path of the whole new model. Its files take their places if the block succeeds."""
        with _scratch_folder() if dry_run else staging_folder(self._output) as folder:
            check_replaceable(self.paths, inputs, force or dry_run)
            parent = os.path.dirname(self._output) or os.curdir
            staged = {path: os.path.join(folder, "new", os.path.relpath(path, parent)) for path in self.paths}
            self._write(staged[self._output], progress)
            yield staged[self._output]
            if dry_run:
                return
            for path, source in staged.items():
                os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
                if os.path.exists(path):
                    prepare_to_replace(source, path)
            settle_watched()
            with signals_deferred():
                # An old model must never be seen with some of the new data.
                if self._locations and os.path.exists(self._output):
                    os.unlink(os.path.realpath(self._output))
                for path, source in staged.items():
                    move(source, path)

    @cached_property
    def _places(self) -> Places:
        return Places(self._model)

    def _write(self, path: str, progress: Progress | None) -> None:
        data = self._model.data
        if self._locations:
            self._place_external()
        done, total = 0, len(data) + sum(each.end for each in self._data_files.values())

        def advance(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            if progress:
                progress(min(done, total), total)

        has_checksums = any("checksum" in entries for entries in self._entries.values())
        for location, each in self._data_files.items():
            target = os.path.join(os.path.dirname(path), native(location))
            _write_file(target, list(spliced(each.file, each.size, each.patches)), advance)
            each.checksum = _sha1(target) if has_checksums else ""
        parts = list(spliced(MappedFile(data), len(data), self._patches()))
        if size_of(parts) > max(_LARGEST_PROTOBUF, len(data)):
            raise OutputError(
                f"{self._output}: with its parted tensors, it would pass protobuf's limit of 2 GB"
            )
        _write_file(path, parts, advance)

    def _data_file(self, entries: Mapping[str, str]) -> _DataFile:
        new = os.path.normpath(self._locations[entries["location"]])
        if new not in self._data_files:
            self._data_files[new] = _DataFile(
                os.path.join(self._model.folder or "", native(entries["location"]))
            )
        return self._data_files[new]

    def _place_external(self) -> None:
        """A tensor is overwritten where it lies, unless another one has some of the same bytes."""
        for location in self._locations:
            self._data_file({"location": location})
        regions: dict[_DataFile, list[tuple[int, int, str]]] = {}
        for name, place in self._places.tensors.items():
            if entries := external_entries(self._model.data, place):
                self._entries[name], start = entries, int(entries.get("offset", "").strip() or 0)
                stop = start + self._model.tensors[name].nbytes
                regions.setdefault(self._data_file(entries), []).append((start, stop, name))
        moved = [name for name in self.added if self._parted.original(name) in self._entries]
        for file, found in regions.items():
            found.sort()
            reached = accumulate((stop for _, stop, _ in found), max, initial=0)
            following = [*(start for start, _, _ in found[1:]), file.size]
            for (start, stop, name), before, after in zip(found, reached, following):
                if name in self._new and before <= start and stop <= after:
                    file.patches.append(Patch(start, stop, [packed(self._new[name])]))
                elif name in self._new:
                    moved.append(name)
        for name in moved:
            entries, tensor = self._entries[self._parted.original(name)], self._new[name]
            offset = self._data_file(entries).append(tensor)
            self._entries[name] = entries | {"offset": str(offset), "length": str(tensor.nbytes)}

    def _patches(self) -> list[Patch]:
        data, patches, edits = self._model.data, [], list[Edit]()
        for name in {**self._new, **self._entries}:
            old = self._model.tensors[name]
            if name in self._parted.copies:
                edits += self._additions(name)
            elif name in self._entries:
                if self._new_entries(name) != external_entries(data, self._place(name)):
                    edits.append(Edit(self._place(name).span, self._message(name)))
            elif isinstance(old, Stored) and getattr(old.file, "data", None) is data:
                patches.append(Patch(old.offset, old.offset + old.nbytes, [self._new[name]]))
            else:
                edits.append(Edit(self._place(name).span, self._message(name)))
        for name, first in self._readers.items():
            _, node, position = self._parted.copies[name]
            span = Message(data, *self._places.nodes[node]).spans(1)[position]
            edits.append(Edit(span, [literal(first.encode())]))
        return patches + patches_for(data, edits)

    def _place(self, name: str) -> Place:
        place = self._places.tensors.get(self._parted.original(name))
        if place is None or self._model.tensors[name].dtype.is_string:
            raise ConversionError(f"tensor {name!r} is stored in a way that cannot take other values")
        return place

    def _new_entries(self, name: str) -> dict[str, str]:
        entries = self._entries[name]
        checksum = {"checksum": self._data_file(entries).checksum} if entries.get("checksum") else {}
        return entries | {"location": self._locations[entries["location"]], **checksum}

    def _message(self, name: str) -> Parts:
        data, place = self._model.data, self._place(name)
        own_name = name if name in self._parted.copies else None
        if name in self._entries:
            return external(data, place.span, self._new_entries(name), own_name)
        return encoded(data, place, self._new[name], own_name)

    def _additions(self, name: str) -> Iterator[Edit]:
        """A copy goes just after its original, and is of the same kind."""
        data, place, parts = self._model.data, self._place(name), self._message(name)
        if place.node and place.attribute:
            number, span = place.node
            if place.form is not Form.NUMBERS:
                parts = rebuilt(data, place.attribute, {place.number: field(place.number, parts)})
            node = rebuilt(data, span, {2: field(2, name), 3: field(3, name), 5: field(5, parts)})
            yield Edit(span, field(number, node), goes_after=True)
            return
        yield Edit(place.span, field(place.number, parts), goes_after=True)
        if place.declared:
            declared = rebuilt(data, place.declared, {1: field(1, name)})
            yield Edit(place.declared, field(11, declared), goes_after=True)


def _scratch_folder() -> AbstractContextManager[str]:
    import tempfile

    return tempfile.TemporaryDirectory()


def _write_file(path: str, parts: Parts, advance: Callable[[int], None]) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    numbered = {str(number): part for number, part in enumerate(parts)}
    with FileContents(numbered, {}, {}, advance) as contents, open_output(path, size_of(parts)) as file:
        for _, block in contents.stream():
            file.write(block)


def _sha1(path: str) -> str:
    import hashlib

    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(usedforsecurity=False)).hexdigest()
