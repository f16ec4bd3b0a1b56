"""The installer's choices, on machines made of stand-ins for their tools and their PCI bus."""

import os
import subprocess
import sys
import threading
import tomllib

import pytest
from helpers import until

from scheduler import deferred_install
from scheduler.errors import InferQueueError
from scheduler.models.hardware import gpu_status, pci_gpus
from scripts.install import (
    ROOT,
    InstallError,
    conda_forge,
    deferred_parts,
    gpu_detection,
    llama_build,
    packages,
    toolchains,
)
from scripts.install import __main__ as steps
from scripts.install.jobs import Job
from scripts.install.venv_swap import venv_to_change


class FakeMachine:
    """A folder of fake programs and PCI devices, which also notes what conda-forge is asked for."""

    def __init__(self, folder):
        self.folder = folder
        self.fetched = []

    def program(self, path, script):
        path = self.folder / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def nvidia(self, cuda="12.8", *capabilities):
        listed = "\\n".join(capabilities or ["8.6"])
        self.program(
            "bin/nvidia-smi",
            f'case "$1" in -L) echo "GPU 0: NVIDIA";; --query*) printf "{listed}\\n";; '
            f'*) echo "| NVIDIA-SMI 570.86 Driver Version: 570.86 CUDA Version: {cuda} |";; esac',
        )

    def nvcc(self, folder, release, compiles=True):
        version = (
            f'[ "$1" = --version ] && echo "Cuda compilation tools, release {release}," && exit'
        )
        return str(self.program(f"{folder}/nvcc", f"{version}\nexit {0 if compiles else 1}"))

    def card(self, vendor, address="0000:03:00.0", kind="0x030000"):
        device = self.folder / "pci" / address
        device.mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text(f"{kind}\n")

    def fetch(self, name, packages):
        self.fetched += packages
        (self.folder / name / "targets/x86_64-linux").mkdir(parents=True, exist_ok=True)
        return self.folder / name


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = FakeMachine(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "none"))
    for name in ("CUDACXX", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pci_gpus, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(gpu_detection, "ROCM_PROGRAMS", tmp_path / "rocm")
    monkeypatch.setattr(toolchains, "TOOLKITS", tmp_path / "local")
    monkeypatch.setattr(conda_forge, "fetch", machine.fetch)
    return machine


def backend(named="auto"):
    return gpu_detection.choose_backend(named)[0]


def test_the_back_end_follows_the_card(machine):
    machine.card("0x1a03", "0000:01:00.0")  # a server's management console
    machine.card("0x8086", "0000:00:02.0")  # built into the CPU
    machine.card("0x8086", "0000:02:00.0", kind="0x020000")  # a network card
    assert backend() == "cpu"
    machine.card("0x8086", "0000:04:00.0")
    assert backend() == "vulkan"
    machine.card("0x1002")
    assert gpu_detection.choose_backend("auto") == (
        "vulkan",
        "this machine has an AMD GPU, and no ROCm compiler",
    )
    machine.program("rocm/hipconfig", '[ "$1" = -l ] && echo /rocm/llvm || echo /rocm')
    assert backend() == "rocm"
    assert toolchains.for_backend("rocm")[1] == {"HIPCXX": "/rocm/llvm/clang", "HIP_PATH": "/rocm"}
    machine.nvidia()
    assert (backend(), backend("cpu")) == ("cuda", "cpu")


def test_a_card_without_its_driver_is_never_silently_left_out(machine):
    machine.card("0x10de")
    machine.program("bin/nvidia-smi", "echo 'NVIDIA-SMI has failed'; exit 9")
    with pytest.raises(InstallError, match=r"driver.*BACKEND=cpu"):
        backend()
    with pytest.raises(InstallError, match="Choose auto, cuda"):
        backend("gpu")


@pytest.mark.parametrize(
    ("cuda", "capabilities", "wanted", "built"),
    [
        ("12.4", ["8.9", "8.6", "8.6"], ">=12.0,<=12.4", "86-real;89-real"),
        ("13.0", ["6.1"], ">=12.0,<=12.9", "61-real"),
        ("13.1", ["12.0"], ">=12.8,<=13.1", "120-real"),
    ],
)
def test_a_driver_without_a_toolkit_gets_one_that_suits_it(
    machine, cuda, capabilities, wanted, built
):
    machine.nvidia(cuda, *capabilities)
    arguments, variables = toolchains.for_backend("cuda")
    assert f"cuda-version{wanted}" in machine.fetched
    assert {"-DGGML_CUDA=on", f"-DCMAKE_CUDA_ARCHITECTURES={built}"} <= set(arguments)
    assert variables["CUDACXX"] == str(machine.folder / "cuda/bin/nvcc")


def test_the_newest_nvcc_that_works_is_used_unless_one_is_named(machine, monkeypatch):
    machine.nvidia("12.8")
    old = machine.nvcc("bin", "11.5")
    right = machine.nvcc("local/cuda-12.4/bin", "12.4")
    machine.nvcc("local/cuda-12.6/bin", "12.6", compiles=False)
    machine.nvcc("local/cuda-13.0/bin", "13.0")
    assert toolchains.for_backend("cuda")[1] == {"CUDACXX": right}
    monkeypatch.setenv("CUDACXX", old)
    assert toolchains.for_backend("cuda")[1] == {} and not machine.fetched
    monkeypatch.setenv("CUDACXX", "/nowhere/nvcc")
    with pytest.raises(InstallError, match="not a program"):
        toolchains.for_backend("cuda")


def test_serving_says_when_an_amd_card_is_left_unused(machine, monkeypatch):
    monkeypatch.setattr(gpu_status, "_nvidia_gpu_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not gpu_status.unused_gpu_warning()
    machine.card("0x1002")
    assert "GPU NOT USED: an AMD" in gpu_status.unused_gpu_warning()


def test_a_driver_that_is_too_old_is_named(machine):
    machine.nvidia("11.4")
    with pytest.raises(InstallError, match=r"CUDA 11\.4.*Update the driver"):
        toolchains.for_backend("cuda")


def test_a_machine_without_a_compiler_or_a_recent_python_gets_them(machine, monkeypatch):
    assert toolchains.host_compiler()["CXX"].startswith(str(machine.folder / "gcc"))
    machine.program("bin/c++", "")
    assert toolchains.host_compiler() == {}
    monkeypatch.setattr(packages.sys, "version_info", (3, 10, 12))
    assert packages.recent_python() == str(machine.folder / "python/bin/python")
    assert str(machine.program("bin/python3.11", "")) == packages.recent_python()


@pytest.mark.parametrize(
    ("script", "problem"), [("echo CPU", "sees no GPU"), ("exit 1", "does not load")]
)
def test_a_gpu_build_that_sees_no_device_fails(machine, script, problem):
    machine.program("venv/bin/python", script)
    with pytest.raises(InstallError, match=f"built for cuda, but {problem}"):
        llama_build.check_device(machine.folder / "venv", "cuda")


def test_the_installer_needs_no_installed_package():
    without_site_packages = [sys.executable, "-S", "-c", "import scripts.install.__main__"]
    subprocess.run(without_site_packages, cwd=ROOT, check=True)


@pytest.mark.model
def test_the_programs_that_the_installer_holds_as_text_still_run(monkeypatch, capsys):
    fetched = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo, **_: fetched.append(repo))
    exec(packages.FETCH_DISTILBERT, {})
    exec(llama_build.LIST_DEVICES, {})
    assert "distilbert" in fetched[0] and capsys.readouterr().out.strip()


def test_a_shader_that_cannot_be_optimized_is_compiled_without(machine):
    machine.program("sdk/bin/glslc", 'case "$*" in *-O*bad*) exit 1;; *) echo "$*";; esac')
    env = {"VULKAN_SDK": str(machine.folder / "sdk"), "PATH": os.defpath}
    for name, run_with in (("good", "-O good"), ("bad", "bad")):
        command = [toolchains.HERE / "glslc.sh", "-O", name]
        assert subprocess.check_output(command, env=env, text=True).strip() == run_with


@pytest.fixture
def venv(machine):
    """An environment whose Python really reads pyproject.toml, and only notes any other command."""
    machine.program(".venv/bin/pip", "")
    machine.program(
        ".venv/bin/python",
        f'case "$2" in *tomllib*) exec {sys.executable} -S "$@";; esac\n'
        f'echo "$*" >> {machine.folder}/commands',
    )
    return machine.folder / ".venv"


def commands_of(venv):
    return (venv.parent / "commands").read_text()


def add_package(venv, name):
    (venv / f"lib/python3.11/site-packages/{name}.dist-info").mkdir(parents=True)


def deferred(venv):
    return {script.name for script in (venv / "deferred").iterdir() if script.suffix != ".lock"}


def test_a_first_run_needs_no_compiler_driver_or_large_package(machine, venv):
    machine.card("0x10de")  # Without its driver, this card would stop a build.
    steps.install(venv, "auto", everything=False)
    assert "textual" in commands_of(venv) and "--editable ." in commands_of(venv)
    for name in (" llama-cpp-python", " torch", " transformers", " ray", " pytest"):
        assert name not in commands_of(venv)
    assert not machine.fetched and deferred(venv) == {"llama.cpp", "predictor", "ray"}


@pytest.mark.parametrize("python", ["/gone/python3.11", "/bin/false"])
def test_an_environment_whose_python_is_gone_or_replaced_is_explained(venv, python):
    (venv / "bin/python").unlink()
    (venv / "bin/python").symlink_to(python)
    with pytest.raises(InstallError, match=r"remove \.venv"):
        steps.install(venv, "auto", everything=False)


def test_each_dependency_is_in_one_part(venv):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    parts = ("base", "llama.cpp", "predictor")
    listed = [line for part in parts for line in packages.requirements(venv, part)]
    assert sorted(listed) == sorted(project["dependencies"])
    assert not any("inferqueue" in line for line in packages.requirements(venv, "dev"))


def test_a_later_run_upgrades_the_parts_that_are_whole_and_install_adds_the_rest(venv):
    add_package(venv, "ray-1.0")
    steps.install(venv, "auto", everything=False)
    add_package(venv, "torch-1.0")  # Its installation was interrupted, so its script is left.
    steps.install(venv, "auto", everything=False)
    assert commands_of(venv).count(f"{venv} ray\n") == 2
    assert deferred(venv) == {"llama.cpp", "predictor"}
    steps.install(venv, "cpu", everything=True)
    assert f"{venv} predictor ray dev\n" in commands_of(venv)
    assert "--verbose --no-deps llama-cpp-python" in commands_of(venv) and not deferred(venv)


def test_iq_console_runs_the_script_of_a_part_that_is_left_out(venv, monkeypatch):
    monkeypatch.setattr(deferred_parts, "ROOT", venv.parent)
    monkeypatch.setattr(sys, "prefix", str(venv))
    monkeypatch.setenv("PATH", os.defpath)
    deferred_install.require_llama_cpp(["unasked"])
    deferred_parts.defer_missing(venv, "vulkan")
    with pytest.raises(InferQueueError, match=r"Could not install llama\.cpp"):
        deferred_install.require_llama_cpp([None, "a b.gguf"])
    assert commands_of(venv) == "-m scripts.install add vulkan llama.cpp  a b.gguf\n"


def test_the_default_model_is_fetched_during_the_build(machine, venv, monkeypatch):
    for prefix in ("CUDA", "HIP", "GGML_VK"):
        monkeypatch.delenv(f"{prefix}_VISIBLE_DEVICES", raising=False)
    steps.add(venv, "cpu", "llama.cpp", ["", "a/b:Q4_0"])
    assert "pull -- HuggingFaceTB/SmolLM2-360M" in commands_of(venv)
    assert "pull -- a/b:Q4_0" in commands_of(venv)
    machine.program("bin/nvidia-smi", "echo '5000 MiB'; echo '5000 MiB'")
    assert "8B" in steps._default_model("cuda")
    assert not steps._default_model("vulkan")
    machine.card("0x1002")
    (machine.folder / "pci/0000:03:00.0/mem_info_vram_total").write_text(f"{16 << 30}\n")
    (machine.folder / "pci/0000:03:00.0/mem_info_vram_used").write_text(f"{12 << 30}\n")
    assert "360M" in steps._default_model("vulkan")


def test_a_part_stays_deferred_after_a_failure_or_a_change_of_versions(venv):
    deferred_parts.defer_missing(venv, "auto")
    with pytest.raises(InstallError, match="pip failed"), deferred_parts.adding(venv, "ray"):
        raise InstallError("pip failed")
    for is_expected_missing in (True, False):
        with deferred_parts.adding(venv, "ray") as is_missing:
            assert is_missing == is_expected_missing
    os.utime(venv / "deferred/predictor", (0, 0))
    with pytest.raises(InstallError, match="has changed"), deferred_parts.adding(venv, "predictor"):
        pass
    assert deferred(venv) == {"llama.cpp", "predictor"}


def test_an_install_waits_for_a_part_that_is_being_added(venv, capsys):
    def install():
        with venv_to_change(venv):
            found.append(deferred(venv))

    found = []
    deferred_parts.defer_missing(venv, "auto")
    installer = threading.Thread(target=install)
    with deferred_parts.adding(venv, "predictor"), deferred_parts.adding(venv, "llama.cpp"):
        installer.start()
        until(lambda: "Waiting for" in capsys.readouterr().out)
    installer.join()
    assert found == [{"ray"}]


def test_the_time_left_allows_for_the_large_files_that_come_last():
    progress = llama_build.BuildProgress()
    log = "  -- Compiling together: a.cxx\n  -- Compiling together: b.cxx\n"
    assert "configuring" in progress.describe(log, 100)
    log += "  [1/4] cc -c a.c\n  [2/4] cc -c b.c\n"
    assert progress.describe(log, 120) == "20%, about 1 min 20 s left"
    assert progress.describe(log, 150) == "20%, about 50 s left"
    log += "  [3/4] c++ -c a.cxx\n"
    assert progress.describe(log, 160) == "60%, about 40 s left"


def test_a_failed_job_shows_the_end_of_its_log(tmp_path, capsys):
    job = Job("Compiling", ["sh", "-c", "echo no such header; exit 1"], tmp_path / "log")
    assert not job.follow()
    assert str(tmp_path / "log") in str(job.error("It failed."))
    assert "no such header" in capsys.readouterr().err
