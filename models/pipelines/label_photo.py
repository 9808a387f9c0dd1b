"""Photo in, top five labels out, as one graph: `python label_photo.py [URL]` serves it as `label_photo`.

The server needs the `image` extra, and this script needs huggingface_hub and safetensors.
"""

import json
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from resnet18 import resnet18

from opserve import Client


def imagenet_labels():
    names = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]
    return [names[str(index)] for index in range(len(names))]


def pipeline(labels):
    return {
        "inputs": [{"name": "photo", "datatype": "BYTES", "shape": ["N"]}],
        "constants": {"names": {"datatype": "BYTES", "shape": [len(labels)], "data": labels}},
        "nodes": [
            {"op": "DecodeImage", "inputs": ["photo"], "outputs": ["pixels"], "attributes": {"resize": 256}},
            {"op": "ImageNormalize", "inputs": ["pixels"], "outputs": ["images"]},
            {"model": "resnet18", "inputs": {"images": "images"}, "outputs": {"logits": "logits"}},
            {"op": "SoftmaxTopK", "inputs": ["logits"], "outputs": ["probabilities", "classes"]},
            {"op": "Gather", "inputs": ["names", "classes"], "outputs": ["labels"]},
        ],
        "outputs": ["labels", "probabilities"],
    }


if __name__ == "__main__":
    client = Client(*sys.argv[1:])
    client.upload("resnet18", resnet18())
    client.upload("label_photo", pipeline(imagenet_labels()))
