"""The entry point."""

import os
import sys

from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error


def main() -> None:
    # numpy's idle threads spin, on the cores that llama.cpp needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from iq_console.cli import cli
    from iq_console.cli.output import print_message

    try:
        cli(prog_name="iq-console")
    except InferQueueError as error:
        print_message(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        print_message(
            f"Error: {describe_os_error(error)}"
            + (f": {error.filename}" if error.filename else "")
            + "."
        )
        sys.exit(1)


if __name__ == "__main__":
    main()
