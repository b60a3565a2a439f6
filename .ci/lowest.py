"""Print requirements for the lowest versions that pyproject.toml admits, but for the packages that are named."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
requirements = "\n".join([*project["dependencies"], *extras["sklearn"], *extras["profile"]])
for name, bound in re.findall(r"^([\w-]+)>=([\d.]+)", requirements, re.MULTILINE):
    if name not in sys.argv[1:]:
        print(f"{name}=={bound}.*")  # a bound such as 1.24 need not be a release itself
