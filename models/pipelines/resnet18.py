"""ResNet-18 from timm's published weights, put together with the builder so that no framework is needed."""

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from opserve import Graph


def resnet18():
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def convolve(x, convolution, norm, stride=1):
        kernel = weights[f"{convolution}.weight"]
        x = x.Conv(kernel, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4, name=convolution)
        parts = ("weight", "bias", "running_mean", "running_var")
        return x.BatchNormalization(*(weights[f"{norm}.{part}"] for part in parts), name=norm)

    def block(x, name):
        stride = 2 if f"{name}.downsample.0.weight" in weights else 1
        y = convolve(x, f"{name}.conv1", f"{name}.bn1", stride).Relu()
        y = convolve(y, f"{name}.conv2", f"{name}.bn2")
        skip = x if stride == 1 else convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return (y + skip).Relu()

    graph = Graph()
    x = convolve(graph.input("images", "FP32", ["N", 3, 224, 224]), "conv1", "bn1", 2).Relu()
    x = x.MaxPool(kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        x = block(block(x, f"layer{stage}.0"), f"layer{stage}.1")
    features = x.GlobalAveragePool().Flatten()
    graph.output("logits", features.Gemm(weights["fc.weight"], weights["fc.bias"], transB=1, name="fc"))
    return graph
