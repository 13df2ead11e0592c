"""Prints the oldest or newest versions that pyproject.toml declares: Python's, or those of the packages.

python scripts/declared_versions.py oldest|newest python|packages
"""

import argparse
import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = ("runtime", "transformers")


def python_version(end):
    if end == "oldest":
        return PROJECT["requires-python"].removeprefix(">=")
    found = re.findall(r"Python :: 3\.(\d+)", "\n".join(PROJECT["classifiers"]))
    return f"3.{max(map(int, found))}"


def pins(end):
    """A requirement for each package with a bound at that end. The installer picks the others' newest."""
    extras = PROJECT["optional-dependencies"]
    for requirement in [*PROJECT["dependencies"], *(each for name in EXTRAS for each in extras[name])]:
        name = re.match(r"[\w.-]+", requirement)[0]
        if end == "oldest" and (bound := re.search(r">=([\d.]+)", requirement)):
            yield f"{name}=={bound[1]}"
        elif end == "newest" and (bound := re.search(r"<(\d+)\.(\d+)", requirement)):
            # Pinned, so that an installer that cannot have it fails, and does not settle for an older one.
            yield f"{name}=={bound[1]}.{int(bound[2]) - 1}.*"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("end", choices=["oldest", "newest"])
    parser.add_argument("of", choices=["python", "packages"])
    options = parser.parse_args()
    print(python_version(options.end) if options.of == "python" else "\n".join(pins(options.end)))
