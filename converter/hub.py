"""Models on the Hugging Face Hub, named `hf://owner/repo[@revision]/path.onnx`."""

from __future__ import annotations

import os
import posixpath
from types import ModuleType
from typing import NamedTuple, TypeGuard

from converter import reader
from converter.errors import MissingExtraError, ModelError, import_extra
from converter.text import elide

PREFIX = "hf://"


class Address(NamedTuple):
    text: str
    repo: str
    revision: str | None
    path: str
    repo_type: str


def is_address(source: object) -> TypeGuard[str]:
    return isinstance(source, str) and source.startswith(PREFIX)


def parse(text: str) -> Address:
    client = _client(text)
    malformed = f"{text}: expected hf://owner/repo/path.onnx or hf://owner/repo@revision/path.onnx"
    try:
        found = client.parse_hf_uri(text)
    except ValueError as error:
        raise ModelError(malformed) from error
    if not _stays_inside(f"{found.id}/{found.path_in_repo}"):
        raise ModelError(malformed)
    if found.type == "bucket":
        raise ModelError(f"{text}: a bucket has no revisions to cache; download the file first")
    return Address(text, found.id, found.revision, found.path_in_repo, found.type)


def _client(text: str) -> ModuleType:
    client = import_extra("huggingface_hub", "hub", f"{text}: reading from the hub")
    if not hasattr(client, "parse_hf_uri"):
        raise MissingExtraError(f"{text}: this needs a newer huggingface_hub: pip install 'weightport[hub]'")
    return client


def load(text: str, external_data: str | os.PathLike[str] | None = None) -> reader.Model:
    """Download a model into the hub's cache and open it. Its data comes too, unless a folder is given."""
    address = parse(text)
    path = download(address)
    try:
        model = reader.load(path, external_data)
    except ModelError as error:
        raise ModelError(*(problem.replace(path, text) for problem in error.problems)) from error
    model.label = text
    # The cache's folder is named after the commit. A branch could move between two downloads.
    commit = path.split(os.sep)[-len(address.path.split("/")) - 1]
    for location in model.external_locations if external_data is None else ():
        if not _stays_inside(relative := posixpath.normpath(location)):
            raise ModelError(f"{text}: the external data path {location!r} leads outside the model's folder")
        download(
            address._replace(revision=commit, path=posixpath.join(posixpath.dirname(address.path), relative))
        )
    return model


def download(address: Address) -> str:
    """The path of one file in the hub's cache."""
    client = _client(address.text)
    try:
        return str(
            client.hf_hub_download(
                address.repo, address.path, revision=address.revision, repo_type=address.repo_type
            )
        )
    except Exception as error:  # The client's HTTP library, and so its errors, vary between releases.
        raise ModelError(f"{address.text}: {_cause(error, address)}") from error


def _stays_inside(path: str) -> bool:
    return "\\" not in path and ":" not in path and not {"", ".", ".."} & {*path.split("/")}


def _cause(error: Exception, address: Address) -> str:
    from huggingface_hub import errors

    detail = elide(" ".join(str(error.__cause__ or error).split()), 300)
    if isinstance(error, errors.GatedRepoError):
        return f"the repository {address.repo} is gated; accept its terms on the hub, and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no repository {address.repo}; if it is private, set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the repository has no revision {address.revision!r}"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return f"{address.path!r} is not in the cache, and the hub did not provide it: {detail}"
    if isinstance(error, errors.EntryNotFoundError):
        return f"the repository has no file {address.path!r}"
    return f"{address.path!r} cannot be downloaded: {detail}"
