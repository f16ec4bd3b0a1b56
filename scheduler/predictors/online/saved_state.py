"""Saves and loads what the length predictor has learned while serving, in a file for each model."""

from __future__ import annotations

import re
import time
from pathlib import Path

from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.predictors.npz_files import NewerFormatError, load_arrays, save_arrays
from scheduler.predictors.online.ensemble import OnlinePredictor
from scheduler.predictors.regression_head import RegressionHead

_FILE_KIND = "learned predictor state"
_FILE_FORMAT = 1


def state_path(state_dir: Path, model: str, head: RegressionHead | None) -> Path:
    """Returns the file in which the length predictor keeps what it has learned about one model.

    `head` is the predictor's pretrained regression layer. Its checksum is in the file's name,
    because what is learned while serving corrects the errors of that one layer.
    """
    name = re.sub(r"[^\w.-]", "_", model)[:120]
    return state_dir / "predictor" / f"{name}.{head.identity if head else 0:08x}.npz"


def save_predictor(predictor: OnlinePredictor, path: Path) -> None:
    save_arrays(path, _FILE_KIND, _FILE_FORMAT, predictor.to_arrays())


def load_predictor(head: RegressionHead | None, path: Path) -> OnlinePredictor:
    """Returns the predictor saved at `path`, or a new predictor if there is no such file.

    Raises ValueError if the file is damaged, and InferQueueError if it is unreadable or too new.
    """
    predictor = OnlinePredictor(head)
    try:
        predictor.restore(load_arrays(path, _FILE_KIND, _FILE_FORMAT))
    except (FileNotFoundError, NotADirectoryError):
        pass
    except NewerFormatError as error:
        raise InferQueueError(f"Cannot use {path}: {error}. Upgrade to use it.") from None
    except OSError as error:
        raise InferQueueError(f"Cannot read {path}: {describe_os_error(error)}.") from None
    except (KeyError, TypeError) as error:
        raise ValueError(f"it lacks {error}") from None
    return predictor


def rename_damaged(path: Path) -> Path:
    """Moves a damaged state file out of the way without deleting it, and returns its new path."""
    return path.rename(path.with_suffix(f".damaged-{time.strftime('%Y%m%dT%H%M%S')}"))
