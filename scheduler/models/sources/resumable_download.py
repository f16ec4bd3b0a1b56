"""Downloads a large file from Hugging Face, resuming where an earlier process stopped.

`hf_hub_download` starts again from the beginning in each new process, which is costly for a model.
"""

from __future__ import annotations

import hashlib
import shutil
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from tqdm import tqdm

from scheduler.errors import InferQueueError

# An ETag of this length is the file's SHA-256.
_SHA256_DIGITS = 64


def download(repo: str, name: str, target: Path) -> None:
    """Downloads the file `name` of a repository to `target`, and verifies its size and checksum."""
    url = hf_hub_url(repo, name)
    metadata = get_hf_file_metadata(url)
    size = metadata.size or 0  # This is 0 if the hub does not give it.
    etag = metadata.etag or ""
    # The ETag is in the name, so that a download of another revision is never resumed.
    revision = hashlib.sha256(etag.encode()).hexdigest()[:8]
    partial = target.with_name(f"{target.name}.{revision}.part")
    partial.touch()
    missing_bytes = size - partial.stat().st_size
    free_bytes = shutil.disk_usage(partial.parent).free
    if missing_bytes > free_bytes:
        raise InferQueueError(
            f"The disk is too full for {name}: it needs {missing_bytes / 1e9:.1f} GB and "
            f"{partial.parent} has {free_bytes / 1e9:.1f} GB. Free some, or set XDG_CACHE_HOME."
        )
    if missing_bytes > 0 or not size:
        _download_rest(url, partial, name, size)
    if not _is_intact(partial, size, etag):
        partial.unlink()
        raise InferQueueError(f"{name} arrived damaged. Run the command again to download it anew.")
    partial.replace(target)


def _download_rest(url: str, partial: Path, name: str, size: int) -> None:
    offset = partial.stat().st_size
    headers = {**build_hf_headers(), "Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, timeout=60) as response:
        hf_raise_for_status(response)
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            offset = 0  # The server has ignored the range, and sends the whole file.
        with (
            partial.open("ab" if offset else "wb") as file,
            tqdm(desc=name, total=size, initial=offset, unit="B", unit_scale=True) as bar,
        ):
            for chunk in response.iter_bytes():
                bar.update(file.write(chunk))


def _is_intact(path: Path, size: int, etag: str) -> bool:
    if size and path.stat().st_size != size:
        return False
    if len(etag) != _SHA256_DIGITS:
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == etag
