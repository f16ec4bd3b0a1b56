"""Downloads a large file from a Hugging Face hub, resuming where an earlier process stopped."""

from __future__ import annotations

import hashlib
import shutil
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from tqdm import tqdm

from scheduler.errors import InferQueueError

_SHA256_DIGITS = 64


def download(repo: str, name: str, target: Path) -> None:
    """`hf_hub_download` starts again from nothing in a new process, which hurts at 5 GB."""
    url = hf_hub_url(repo, name)
    metadata = get_hf_file_metadata(url)
    size = metadata.size or 0
    etag = metadata.etag or ""
    part = target.with_name(f"{target.name}.{hashlib.sha256(etag.encode()).hexdigest()[:8]}.part")
    part.touch()
    have = part.stat().st_size
    if size - have > (free := shutil.disk_usage(part.parent).free):
        raise InferQueueError(
            f"The disk is too full for {name}: it needs {(size - have) / 1e9:.1f} GB and "
            f"{part.parent} has {free / 1e9:.1f} GB. Free some, or set XDG_CACHE_HOME."
        )
    if have < size or not size:
        headers = {**build_hf_headers(), "Range": f"bytes={have}-", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, timeout=60) as response:
            hf_raise_for_status(response)
            have = have if response.status_code == 206 else 0
            with (
                part.open("ab" if have else "wb") as file,
                tqdm(desc=name, total=size, initial=have, unit="B", unit_scale=True) as bar,
            ):
                for chunk in response.iter_bytes():
                    bar.update(file.write(chunk))
    with part.open("rb") as whole:
        digest = hashlib.file_digest(whole, "sha256").hexdigest()
    if (size and part.stat().st_size != size) or (len(etag) == _SHA256_DIGITS and digest != etag):
        part.unlink()
        raise InferQueueError(f"{name} arrived damaged. Run the command again to download it anew.")
    part.replace(target)
