"""The doubles that have to be native code."""

import subprocess

from tests.harness.servers import program


def shared_library(source, path):
    subprocess.run(
        [program("cc"), "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, source], check=True
    )
    return path
