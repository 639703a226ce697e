"""Install vLLM's source and compiled kernels into this environment: `python install_package.py SOURCE LIBRARY`."""

import re
import shutil
import sys
import sysconfig
from importlib.metadata import PathDistribution
from pathlib import Path

SITE_PACKAGES = Path(sysconfig.get_path("platlib"))


def repair_slot_mapping(package: Path) -> None:
    """The CPU stand-in for this Triton kernel is called by position, and has two parameters that the kernel lacks."""
    file = package / "utils/cpu_triton_utils.py"
    function, boundary, rest = file.read_text().partition("def _ensure_int64")
    kept = [line for line in function.splitlines(keepends=True) if not re.search("BLOCKS_PER_KV|block_size:", line)]
    file.write_text("".join(kept).replace("block_size", "KV_CACHE_BLOCK_SIZE") + boundary + rest)


def add_kernels(package: Path, library: Path) -> None:
    """vLLM picks one of three names by the host's instruction set. The AVX2 build runs on all three."""
    shutil.copy(library, package / "_C.abi3.so")
    for name in ("_C_AVX2", "_C_AVX512"):
        (package / f"{name}.abi3.so").symlink_to("_C.abi3.so")


def add_metadata(egg_info: Path) -> None:
    version = f"{PathDistribution(egg_info).version}+cpu"  # the suffix makes vLLM choose its CPU platform
    folder = SITE_PACKAGES / f"vllm-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
    shutil.copy(egg_info / "entry_points.txt", folder)


def add_command() -> None:
    command = Path(sysconfig.get_path("scripts")) / "vllm"
    command.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -P -m vllm.entrypoints.cli.main "$@"\n')
    command.chmod(0o755)


def main(source: Path, library: Path) -> None:
    package = shutil.copytree(source / "vllm", SITE_PACKAGES / "vllm")
    repair_slot_mapping(package)
    add_kernels(package, library)
    add_metadata(source / "vllm.egg-info")
    add_command()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
