"""What `opserve score` replaces: the same reader and writer around the bare runtime, with no checks."""

import sys

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.csv

model, source, target = sys.argv[1:]
session, writer = onnxruntime.InferenceSession(model), None
options = pa.csv.ConvertOptions(
    column_types={
        "id": pa.string(),
        "age": pa.float32(),
        "tenure": pa.float32(),
        "monthly charge": pa.float32(),
    }
)
for batch in pa.csv.open_csv(source, convert_options=options):
    columns = {name.replace(" ", "_"): batch[name] for name in batch.column_names if name != "id"}
    labels, maps = session.run(None, {name: each.to_numpy(False)[:, None] for name, each in columns.items()})
    batch = batch.append_column("label", pa.array(labels))
    for name in maps[0]:
        batch = batch.append_column(name, pa.array(np.array([row[name] for row in maps], np.float32)))
    writer = writer or pa.csv.CSVWriter(target, batch.schema)
    writer.write(batch)
writer.close()
