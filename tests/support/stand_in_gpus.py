"""Stand-in GPUs: llama.cpp's RPC devices, served on loopback from this machine's own memory.

They show where a model's layers go, and nothing about speed. Run as a program, this file serves one
such device.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

LIBRARIES = Path(find_spec("llama_cpp").origin).parent / "lib"
POINTER = ctypes.c_void_p
SIZE = ctypes.c_size_t
# Python runs this at its start, so the product itself needs no way to reach such a device.
_REGISTER = """
import ctypes
rpc, ggml = ctypes.CDLL({library!r}), ctypes.CDLL({ggml!r})
rpc.ggml_backend_rpc_add_server.restype = ctypes.c_void_p
for endpoint in {endpoints!r}:
    ggml.ggml_backend_register(ctypes.c_void_p(rpc.ggml_backend_rpc_add_server(endpoint)))
"""


class _Mallinfo(ctypes.Structure):
    _fields_ = (("fields", SIZE * 10),)


def _allocated_bytes():
    """Return the bytes that this process has taken from malloc, in mapped and heap blocks."""
    fields = ctypes.CFUNCTYPE(_Mallinfo)(("mallinfo2", ctypes.CDLL(None)))().fields
    return fields[4] + fields[7]


@cache
def _library():
    """Compile llama.cpp's RPC back end once, and return the path of the library."""
    from llama_cpp_files import llama_cpp_source

    ggml = llama_cpp_source() / "ggml"
    library = ggml / "librpc.so"
    if not library.exists():
        sources = [ggml / f"src/ggml-rpc/{name}.cpp" for name in ("ggml-rpc", "log", "transport")]
        flags = ["-std=c++17", "-shared", "-fPIC", f"-I{ggml}/include", f"-I{ggml}/src"]
        built = library.with_suffix(f".{os.getpid()}")
        link = [f"-L{LIBRARIES}", "-lggml-base", "-o", built]
        subprocess.run(["c++", *flags, *sources, *link], check=True)
        built.rename(library)
    return library


def _listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def stand_in_gpus(folder, *sizes_mib):
    """Start a stand-in GPU of each size, and yield the environment for a process that sees them.

    A size may be a pair: the memory that the GPU claims to have, and the less that it really has.
    """
    from helpers import free_port, until

    environment = os.environ | {"LD_LIBRARY_PATH": str(LIBRARIES), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        endpoints = []
        for size in sizes_mib:
            port = free_port()
            sizes = size if isinstance(size, tuple) else (size, size)
            command = [sys.executable, __file__, _library(), port, *sizes]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = stack.enter_context(
                subprocess.Popen(list(map(str, command)), env=environment, **quiet)
            )
            stack.callback(process.kill)
            until(lambda port=port: _listening(port))
            endpoints.append(f"127.0.0.1:{port}".encode())
        (folder / "site").mkdir(exist_ok=True)
        (folder / "site/sitecustomize.py").write_text(
            _REGISTER.format(
                library=str(_library()), ggml=str(LIBRARIES / "libggml.so"), endpoints=endpoints
            )
        )
        yield environment | {"PYTHONPATH": str(folder / "site")}


def run_python(environment, code, *arguments):
    """Run Python code in a process that sees the stand-in GPUs, and return what it prints."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.check_output(command, env=environment, text=True)


def run_doctor(environment, *flags):
    """Run `doctor` in a process that sees the stand-in GPUs, and return its checks."""
    command = [sys.executable, "-m", "iq_console", "doctor", "--port", "0", "--json"]
    ran = subprocess.run([*command, *map(str, flags)], env=environment, capture_output=True)
    return json.loads(ran.stdout)["checks"]


def _serve(library, port, claimed_mib, real_mib):
    """Serve the CPU device over RPC, with two functions replaced so that its memory is limited."""
    rpc = ctypes.CDLL(library)
    ggml = ctypes.CDLL(str(LIBRARIES / "libggml.so"))
    ggml.ggml_backend_dev_get.restype = ggml.ggml_backend_dev_buffer_type.restype = POINTER
    device = POINTER(ggml.ggml_backend_dev_get(0))
    functions = (POINTER * 3).from_address(device.value)
    buffers = (POINTER * 2).from_address(ggml.ggml_backend_dev_buffer_type(device))
    allocator = ctypes.CFUNCTYPE(POINTER, POINTER, SIZE)
    allocate = allocator(buffers[1])
    before = _allocated_bytes()

    @ctypes.CFUNCTYPE(None, POINTER, ctypes.POINTER(SIZE), ctypes.POINTER(SIZE))
    def memory(_, free, total):
        total[0] = int(claimed_mib) << 20
        free[0] = max(0, total[0] - (_allocated_bytes() - before))

    @allocator
    def limited(kind, size):
        fits = _allocated_bytes() - before + size <= int(real_mib) << 20
        return allocate(kind, size) if fits else None

    functions[2] = ctypes.cast(memory, POINTER)
    buffers[1] = ctypes.cast(limited, POINTER)
    endpoint = f"127.0.0.1:{port}".encode()
    rpc.ggml_backend_rpc_start_server(endpoint, None, SIZE(1), SIZE(1), ctypes.byref(device))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
