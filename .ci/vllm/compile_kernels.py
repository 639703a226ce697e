"""Compile vLLM's AVX2 kernels without oneDNN: `python compile_kernels.py SOURCE LIBRARY`.

vLLM's own build clones oneDNN, so it cannot run offline. Without oneDNN, vLLM uses torch's linear layer.
"""

import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TORCH = Path(sysconfig.get_path("platlib")) / "torch"
FLAGS = [
    *("-std=gnu++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"),
    *("-DNDEBUG", "-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DPy_LIMITED_API=3"),
    *("-Icsrc", f"-I{TORCH}/include", f"-I{TORCH}/include/torch/csrc/api/include"),
    f"-I{sysconfig.get_path('include')}",
]


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def drop_onednn_bindings() -> None:
    bindings = Path("csrc/cpu/torch_bindings.cpp")
    text = bindings.read_text()
    registration = text.index('ops.def("release_dnnl_matmul_handler')
    start, end = text.rindex("\n#if ", 0, registration), text.index("\n#endif", registration)
    bindings.write_text(text[:start] + "\n#if 0" + text[end:])


def kernel_files() -> list[str]:
    """What vLLM's CMake lists for AVX2. Attention takes longest to compile, so it goes first."""
    listing = Path("cmake/cpu_extension.cmake").read_text().split("set(VLLM_EXT_SRC_AVX2")[1].split(")")[0]
    files = [file for file in re.findall(r'"(.+\.cpp)"', listing) if "dnnl" not in file]
    return sorted(files, key=lambda file: "attn" not in file)


def compile_file(file: str) -> str:
    print(f"Compiling {file}", flush=True)
    run("g++", *FLAGS, "-include", "precompiled.h", "-c", file, "-o", f"{file}.o")
    return f"{file}.o"


def main(source: Path, library: Path) -> None:
    os.chdir(source)
    run(sys.executable, "csrc/cpu/generate_cpu_attn_dispatch.py")
    drop_onednn_bindings()
    # Parsing torch's headers is most of the work for a small file, so it is done once.
    Path("precompiled.h").write_text("#include <torch/all.h>\n")
    run("g++", *FLAGS, "-x", "c++-header", "precompiled.h")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_file, kernel_files()))
    # No rpath: vLLM imports torch first, and the library has to serve in any environment.
    run("g++", "-shared", "-fopenmp", *objects, f"-L{TORCH}/lib", "-ltorch", "-ltorch_cpu", "-lc10", "-o", library)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
