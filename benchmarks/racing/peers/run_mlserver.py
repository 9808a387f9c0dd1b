"""MLServer, with metrics, access logs and compression off."""

import json
import os
import sys
from pathlib import Path

from job import BATCH_WINDOW_MS, JOB

server = {
    "host": JOB.host,
    "http_port": JOB.port,
    "grpc_port": JOB.spare_port,
    "metrics_endpoint": None,
    "debug": False,
    "gzip_enabled": False,
    "parallel_workers": JOB.workers if JOB.workers > 1 else 0,  # 0 runs the model in the server's process
}
model = {"implementation": "mlserver_model.Runtime"}
if hasattr(JOB, "pipeline"):
    model = {"implementation": "mlserver_sklearn.SKLearnModel", "parameters": {"uri": JOB.pipeline}}
if JOB.batch > 1:
    model |= {"max_batch_size": JOB.batch, "max_batch_time": BATCH_WINDOW_MS / 1000}

Path("settings.json").write_text(json.dumps(server))
for name in JOB.files:
    Path(name).mkdir()
    Path(name, "model-settings.json").write_text(json.dumps({"name": name, **model}))
os.execl(Path(sys.executable).with_name("mlserver"), "mlserver", "start", ".")
