"""Send a file, draw a chart, and get it back both as a picture and as text for a model."""

from pathlib import Path

from warmcell import Sandbox

with Sandbox() as box:
    box.files.write("sales.csv", "region,units\nnorth,12\nsouth,7\nwest,9\n")
    run = box.run("import pandas as pd; pd.read_csv('sales.csv').plot.bar(x='region');", timeout=60)

Path("sales.png").write_bytes(run.images[0])
print(run.render())
