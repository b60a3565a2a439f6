"""Print pip constraints for the lowest versions that pyproject.toml admits. Pins in the given files win."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
requirements = "\n".join([*project["dependencies"], *extras["sklearn"], *extras["profile"]])
versions = dict(re.findall(r"^([\w-]+)>=([\d.]+)", requirements, re.MULTILINE))
for path in sys.argv[1:]:
    versions.update(re.findall(r"^([\w-]+)==(\S+)", Path(path).read_text(), re.MULTILINE))
for name, version in versions.items():
    print(f"{name}=={version}")
