"""Keeps what the predictor has learned, in one file for each model and head."""

from __future__ import annotations

import re
import time
from pathlib import Path

from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.predictors.npz_files import NewerFormatError, load_arrays, save_arrays
from scheduler.predictors.online.ensemble import OnlinePredictor
from scheduler.predictors.regression_head import RegressionHead

_KIND = "learned predictor state"
_FORMAT = 1


def state_path(state_dir: Path, model: str, head: RegressionHead | None) -> Path:
    """What was learned corrects one head's errors, so it is of no use to another."""
    name = re.sub(r"[^\w.-]", "_", model)[:120]
    return state_dir / "predictor" / f"{name}.{head.identity if head else 0:08x}.npz"


def save_predictor(learner: OnlinePredictor, path: Path) -> None:
    save_arrays(path, _KIND, _FORMAT, learner.state())


def load_predictor(head: RegressionHead | None, path: Path) -> OnlinePredictor:
    """Raises ValueError if the file is damaged."""
    learner = OnlinePredictor(head)
    try:
        learner.restore(load_arrays(path, _KIND, _FORMAT))
    except (FileNotFoundError, NotADirectoryError):
        pass
    except NewerFormatError as error:
        raise InferQueueError(f"Cannot use {path}: {error}. Upgrade to use it.") from None
    except OSError as error:
        raise InferQueueError(f"Cannot read {path}: {describe_os_error(error)}.") from None
    except (KeyError, TypeError) as error:
        raise ValueError(f"it lacks {error}") from None
    return learner


def set_aside(path: Path) -> Path:
    return path.rename(path.with_suffix(f".damaged-{time.strftime('%Y%m%dT%H%M%S')}"))
