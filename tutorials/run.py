"""Run the notebooks, each in an empty folder. With --save, store their fresh output."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path)
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    for path in options.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        notebook, start = nbformat.read(path, as_version=4), time.monotonic()
        with TemporaryDirectory() as folder:
            NotebookClient(notebook, record_timing=False, store_widget_state=False).execute(
                cwd=folder
            )
        print(f"{path.name}: {time.monotonic() - start:.0f} s", flush=True)
        if options.save:
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
