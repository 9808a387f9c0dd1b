"""Infinity with one of its CPU engines, in FP32."""

import os
import sys
from pathlib import Path

from job import JOB

os.environ.update(INFINITY_ANONYMOUS_USAGE_STATS="0", HF_HUB_OFFLINE="1")
flags = f"--engine {JOB.engine} --batch-size {JOB.batch} --host {JOB.host} --port {JOB.port} --device cpu"
flags += " --pooling-method mean --onnx-do-not-prefer-quantized --no-model-warmup --no-bettertransformer"
flags += " --served-model-name minilm --url-prefix /v1 --log-level error"
if JOB.engine == "optimum":  # it finds a local file only by its bare name
    os.environ["HF_HUB_CACHE"] = str(Path.cwd())
    os.chdir(JOB.model)
    JOB.model = "."
program = Path(sys.executable).with_name("infinity_emb")
os.execl(program, program, "v2", "--model-id", JOB.model, *flags.split())
