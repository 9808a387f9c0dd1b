"""sentence-transformers with no server. For each line of input, it times `encode` on those lists of texts."""

import itertools
import json
import sys
import time

from sentence_transformers import SentenceTransformer

model = SentenceTransformer(sys.argv[1], device="cpu")
for line in sys.stdin:
    job, latencies = json.loads(line), []
    for texts in itertools.cycle(job["requests"]):
        began = time.perf_counter()
        model.encode(texts, show_progress_bar=False)
        latencies.append(time.perf_counter() - began)
        if sum(latencies) > job["seconds"]:
            break
    print(json.dumps(latencies), flush=True)
