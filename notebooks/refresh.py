"""Runs the named notebooks, or all, and stores their outputs: no bars, and small pictures."""

import base64
import io
import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image


def with_small_palette(encoded):
    smaller = io.BytesIO()
    picture = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    picture.quantize(128, Image.Quantize.FASTOCTREE).save(smaller, "png", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


os.environ["TQDM_DISABLE"] = "1"
for path in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, record_timing=False).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for data in (output.get("data", {}) for output in cell.outputs):
                if "image/png" in data:
                    data["image/png"] = with_small_palette(data["image/png"])
    nbformat.write(notebook, path)
