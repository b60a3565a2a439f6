"""Run the device tests and the benchmarks on a GPU, and write what happened to one Markdown file."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

_HARDWARE = (["nvidia-smi"], ["vulkaninfo", "--summary"], ["system_profiler", "SPDisplaysDataType"])


def main():
    parser = argparse.ArgumentParser("python -m tests.devices.report", description=__doc__)
    parser.add_argument("device", help="webgpu, cuda or cuda:<number>")
    parser.add_argument("--out", type=Path, default=Path("out/gpu"), help="the folder for report.md and the results")
    options, for_benchmarks = parser.parse_known_args()
    python = [sys.executable, "-m"]
    # The commands whose failure is a finding, under their headings.
    steps = {
        "Installation": [*python, "ortbridge", "env"],
        "Tests": [*python, "pytest", "-q", "-ra", "--tb=short", "tests/devices", "tests/bridge/test_devices.py"],
        "Benchmarks": [*python, "benchmarks", "--device", options.device, "--out", str(options.out), *for_benchmarks],
    }
    steps = {f"Hardware: {command[0]}": command for command in _HARDWARE if shutil.which(command[0])} | steps
    environment, has_failed = os.environ | {"ORTBRIDGE_TEST_DEVICE": options.device}, False
    options.out.mkdir(parents=True, exist_ok=True)
    with open(options.out / "report.md", "w", encoding="utf-8") as report:
        print(f"# ortbridge on {options.device}", file=report)
        if "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER" in environment:
            print("\nA software adapter was allowed, so this may not be a GPU.", file=report)
        for title, command in steps.items():
            print(f"{title} ...", flush=True)
            done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
            has_failed |= done.returncode != 0 and command not in _HARDWARE
            text = done.stdout if title == "Benchmarks" else f"```text\n{done.stdout}```"
            errors = f"\n\nIt ended with status {done.returncode}.\n\n```text\n{done.stderr}```" * bool(done.returncode)
            print(f"\n## {title}\n\n{text}{errors}", file=report, flush=True)
    print(f"Wrote {report.name}")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
