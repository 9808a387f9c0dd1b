"""FastAPI with the original pipeline, as its users would write it."""

import os
from typing import Any

import joblib
import pandas as pd
import uvicorn
from fastapi import FastAPI
from job import JOB

app, pipeline = FastAPI(), joblib.load(JOB.pipeline)


@app.post("/predict")
async def predict(body: dict[str, list[dict[str, Any]]]) -> dict[str, list[dict[str, Any]]]:
    scores = pipeline.predict_proba(pd.DataFrame(body["records"]).fillna(JOB.fill))
    classes = pipeline.classes_.tolist()
    rows = [
        {"label": classes[row.argmax()], "scores": dict(zip(classes, row.tolist(), strict=True))}
        for row in scores
    ]
    return {"records": rows}


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    uvicorn.run("run_fastapi:app", host=JOB.host, port=JOB.port, workers=JOB.workers, log_level="error")
