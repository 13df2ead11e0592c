import json
import shutil
import subprocess

import pytest


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    """Runs a script that imports transformers.js, and returns the JSON that it prints."""
    if shutil.which("npm") is None:
        pytest.skip("transformers.js needs Node.js")
    project = tmp_path_factory.mktemp("javascript")
    install = ["npm", "install", "--prefix", project, "--ignore-scripts", "@huggingface/transformers"]
    subprocess.run(install, check=True)

    def run(script, *arguments):
        (project / "run.mjs").write_text(script)
        command = ["node", project / "run.mjs", *arguments]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    return run
