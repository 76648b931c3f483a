"""Takes the README's picture of the report, from a real run of the demo: `python -m docs.images.build`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.browser import browser_page
from tests.harness.jobs import clean_environ

_PICTURE = Path(__file__).with_name("report.png")
_WIDTH = 1280


def main():
    with tempfile.TemporaryDirectory() as folder, browser_page(_WIDTH) as page:
        subprocess.run([sys.executable, "-m", "fr_otel", "demo"], cwd=folder, env=clean_environ(), check=True)
        page.goto(Path(folder, "fr-otel-demo", "report.html").as_uri())
        graph = page.locator("#graph").bounding_box()
        clip = {"x": 0, "y": 0, "width": _WIDTH, "height": graph["y"] + graph["height"] + 10}
        page.screenshot(path=_PICTURE, full_page=True, clip=clip)


if __name__ == "__main__":
    main()
