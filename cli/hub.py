"""The command's requests to the Hub. Only the first names a revision, and the rest name the commit that it gave."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, constants, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from ..chat.vocabulary import VOCAB_FILE
from ..weights.headers import LENGTH_BYTES, MAX_HEADER_BYTES

SMALL_FILES = ["*.json", "*.jinja", VOCAB_FILE]  # These are all that the command reads besides the shards.


class HubFile(NamedTuple):
    """A file as the Hub lists it."""

    size: int
    hash: str  # This is the SHA-256 of a large file, or Git's SHA-1 of a small one.


class Snapshot(NamedTuple):
    """One commit of a repository, and its folder in the Hub's cache, which may lack some of its files."""

    repo_id: str
    folder: Path

    @property
    def commit(self) -> str:
        return self.folder.name

    @property
    def blobs(self) -> Path:
        """The folder that holds the files of all the repository's commits, under their hashes."""
        return self.folder.parents[1] / "blobs"

    def list_files(self) -> dict[str, HubFile]:
        with explaining_errors(f"Listing the files of {self.repo_id} failed"):
            entries = list(HfApi().list_repo_tree(self.repo_id, revision=self.commit))
        return {
            entry.path: HubFile(entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
            for entry in entries
            if isinstance(entry, RepoFile)
        }

    def link_if_cached(self, name: str) -> None:
        """Add a file to the folder if that needs no download, as when an earlier commit had the same file."""
        with explaining_errors(f"Looking up {name} in {self.repo_id} failed"):
            if hf_hub_download(self.repo_id, name, revision=self.commit, dry_run=True).is_cached:
                hf_hub_download(self.repo_id, name, revision=self.commit)

    def fetch(self, names: list[str]) -> None:
        patterns = [name.replace("[", "[[]") for name in names]
        with explaining_errors(f"Downloading {self.repo_id} failed, and the next run keeps the shards that are whole"):
            snapshot_download(self.repo_id, revision=self.commit, allow_patterns=patterns)

    def fetch_header(self, name: str, file_size: int) -> bytes:
        """Return a shard's bytes up to its first tensor. If they make no sense, reading the header will say so."""
        if file_size < LENGTH_BYTES:
            return b""
        length = self.fetch_start(name, LENGTH_BYTES)
        header_size = int.from_bytes(length, "little")
        if header_size > min(MAX_HEADER_BYTES, file_size - LENGTH_BYTES):
            return length
        return self.fetch_start(name, LENGTH_BYTES + header_size)

    def fetch_start(self, name: str, num_bytes: int) -> bytes:
        """Return a file's first bytes. They are streamed, because a mirror may ignore the range and send it all."""
        url = hf_hub_url(self.repo_id, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{num_bytes - 1}"}
        data = bytearray()
        with (
            explaining_errors(f"Fetching the header of {name} in {self.repo_id} failed"),
            http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response,
        ):
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > num_bytes:
                    break
        return bytes(data[:num_bytes])


def fetch_small_files(repo_id: str, revision: str | None) -> Path:
    """Fetch the config, the settings, the tokenizer and the index, and return the folder of the revision's commit.

    If the Hub cannot be reached, this is the commit that the revision named the last time.
    """
    with explaining_errors(f"{repo_id} is not a folder, and fetching it from the Hub failed"):
        return Path(
            snapshot_download(repo_id, revision=revision, allow_patterns=SMALL_FILES, ignore_patterns="*/*.json")
        )


@contextlib.contextmanager
def explaining_errors(what_failed: str) -> Iterator[None]:
    """Turn a failed request into an `OSError`. The Hub's library lets those of its HTTP and Xet clients through."""
    try:
        yield
    except Exception as error:
        raise OSError(f"{what_failed}: {error}") from error
