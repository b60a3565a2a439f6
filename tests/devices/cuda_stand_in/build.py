"""`python build.py FOLDER INCLUDE` writes the stand-in's libraries for the onnxruntime-gpu that Python finds.

It needs a C compiler, `nm`, and CUDA's headers in INCLUDE.
"""

import importlib.util
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

DRIVER = Path(__file__).with_name("driver.c")
LIBRARY = "libcuda_stand_in.so"

# What the functions that driver.c does not define do, by the first pattern that matches.
BODIES = {
    r"(cuda(Stream|Event)|cublas|cublasLt|cudnn)Create.*": "stand_in_create(first)",
    r"cublas.*([gG]emm.*|geam|LtMatmul)": "stand_in_product()",
    r"cudnn(?!Get|Find|Create|Set|Destroy).*(Forward.*|Execute|Tensor)": "stand_in_cudnn_call()",
    r".*": "0",
}


def wanted_functions(provider):
    """By library. The provider looks cuDNN's up by name, after it has started."""
    functions = defaultdict(set, {"libcurand.so.10": set()})
    for line in subprocess.check_output(["nm", "--dynamic", "--undefined-only", provider], text=True).splitlines():
        name, _, library = line.split()[-1].partition("@")
        if name.lstrip("_").startswith("cu"):
            functions[library or "libcuda.so.1"].add(name)
    names = {name.decode() for name in re.findall(rb"cudnn[A-Z]\w+(?=\0)", provider.read_bytes())}
    functions["libcudnn.so.9"] |= {name for name in names if not name.endswith("_t")}
    return functions


def stubs(names):
    written = set(re.findall(r"^\w[\w *]*?(\w+)\(", DRIVER.read_text(), re.MULTILINE))
    yield "int stand_in_create(void **), stand_in_product(void), stand_in_cudnn_call(void);"
    for name in sorted(names - written):
        body = next(body for pattern, body in BODIES.items() if re.fullmatch(pattern, name))
        yield f"int {name}(void **first) {{ return {body}; }}"


def build(folder, include):
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    functions = wanted_functions(package / "capi" / "libonnxruntime_providers_cuda.so")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "stubs.c").write_text("\n".join(stubs(set().union(*functions.values()))))
    # One file answers to every library's name, and gives each function the version that the provider asks for.
    versions = (f"{library} {{ {' '.join(f'{name};' for name in names)} }};" for library, names in functions.items())
    (folder / "versions").write_text("\n".join(versions))
    compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", f"-I{include}", "-Wl,--version-script=versions"]
    subprocess.run([*compiler, DRIVER.resolve(), "stubs.c", "-o", LIBRARY], cwd=folder, check=True)
    for library in functions:
        (folder / library).unlink(missing_ok=True)
        (folder / library).symlink_to(LIBRARY)


if __name__ == "__main__":
    build(*(Path(argument).resolve() for argument in sys.argv[1:]))
