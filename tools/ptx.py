"""Compiles the CUDA kernels to PTX, or checks the committed PTX. Run it through `tools/ptx`."""

import argparse
import ctypes
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KERNELS = ROOT / "src/backend/cuda/kernels"
BASELINES = ROOT / "benches/harness/baselines.cu"
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
# PTX 7.8 for sm_70 loads on every driver from 520 on, and on every GPU from Volta on.
HEADER = (".version 7.8", ".target sm_70")
TARGETS = (70, 75, 80, 86, 89, 90, 100, 120)


def compile_to_ptx(source: Path) -> str:
    libraries = NVIDIA / "cuda_nvrtc/lib"
    ctypes.CDLL(str(libraries / "libnvrtc-builtins.so.11.8"))
    nvrtc = ctypes.CDLL(str(libraries / "libnvrtc.so.11.2"))
    program = ctypes.c_void_p()

    def output(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
        return text.value.decode()

    name = source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 0, None, None)
    options = [b"-arch=compute_70", b"-std=c++17", b"-default-device", f"-I{KERNELS}".encode()]
    argv = (ctypes.c_char_p * len(options))(*options)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), argv)
    if (log := output("ProgramLog")) or failed:
        sys.exit(f"{source.name} does not compile cleanly:\n{log}")
    return output("PTX")


def check_assembles(ptx: Path, target: int) -> None:
    ptxas = NVIDIA / "cuda_nvcc/bin/ptxas"
    command = [str(ptxas), "-v", f"-arch=sm_{target}", "-o", "/dev/null", str(ptx)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    local_memory = re.findall(r"(\d+) bytes (?:stack frame|spill)", result.stderr)
    if result.returncode or set(local_memory) != {"0"}:
        sys.exit(f"{ptx.name} fails or spills on sm_{target}:\n{result.stderr}")
    registers = max(map(int, re.findall(r"Used (\d+) registers", result.stderr)))
    print(f"{ptx.name}: sm_{target} assembles, no spills, at most {registers} registers")


def check(ptx: Path, fresh: str) -> None:
    if not ptx.exists() or ptx.read_text() != fresh:
        sys.exit(f"{ptx.name} does not match its source: run tools/ptx")
    if not set(HEADER) <= set(fresh.splitlines()):
        sys.exit(f"{ptx.name} does not declare {' and '.join(HEADER)}")
    for target in TARGETS:
        check_assembles(ptx, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="verify instead of writing")
    checking = parser.parse_args().check
    for source in [*sorted(KERNELS.glob("*.cu")), BASELINES]:
        ptx, fresh = source.with_suffix(".ptx"), compile_to_ptx(source)
        if checking:
            check(ptx, fresh)
        else:
            ptx.write_text(fresh)


if __name__ == "__main__":
    main()
