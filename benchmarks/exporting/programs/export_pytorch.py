"""Exports small PyTorch models, each with both of its exporters."""

from functools import partial

import torch
import transformers
from saving import floats, save_all, token_ids
from torch import nn
from torch.nn import functional as F

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}


class Network(nn.Module):
    """`forward(layers, *inputs)` as a module."""

    def __init__(self, forward, *layers):
        super().__init__()
        self.function, self.layers = forward, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def text(kind, task="AutoModel", **settings):
    config = transformers.AutoConfig.for_model(kind, vocab_size=128, pad_token_id=0, **settings)
    config.use_cache = False
    model = getattr(transformers, task).from_config(config)
    ids = token_ids()
    network = Network(lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0], model)
    return network, {"input_ids": ids, "attention_mask": (ids > 0).astype(ids.dtype)}


def vision(kind, task="AutoModelForImageClassification", **settings):
    model = getattr(transformers, task).from_config(transformers.AutoConfig.for_model(kind, **settings))
    return Network(lambda model, pixels: model(pixels)[0], model), {"pixels": floats(3, 32, 32)}


def recurrent(cell):
    def forward(embed, cell, head, ids):
        return head(cell(embed(ids))[0][:, -1])

    layers = nn.Embedding(128, 8), cell(8, 8, 2, batch_first=True, bidirectional=True), nn.Linear(16, 3)
    return Network(forward, *layers), {"input_ids": token_ids()}


def text_convolution():
    def forward(embed, narrow, wide, ids):
        x = embed(ids).transpose(1, 2)
        return torch.cat([F.relu(convolve(x)).amax(2) for convolve in (narrow, wide)], 1)

    return Network(forward, nn.Embedding(128, 8), nn.Conv1d(8, 4, 2), nn.Conv1d(8, 4, 3)), {
        "input_ids": token_ids()
    }


def encoder_layer():
    def forward(embed, layer, ids):
        return layer(embed(ids), src_key_padding_mask=ids == 0).mean(1)

    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return Network(forward, nn.Embedding(128, 16), layer), {"input_ids": token_ids()}


def u_net():
    def forward(down, middle, up, x):
        near = down(x)
        far = F.interpolate(middle(F.max_pool2d(near, 2)), size=near.shape[2:], mode="bilinear")
        return up(torch.cat([near, far], 1))

    down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
    return Network(forward, down, nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(8, 2, 2, 2)), {
        "pixels": floats(3, 16, 16)
    }


def style_transfer():
    layers = nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8, affine=True), nn.PReLU()
    return nn.Sequential(*layers, nn.PixelShuffle(2), nn.Upsample(scale_factor=2)), {
        "pixels": floats(3, 8, 8)
    }


def spatial_transformer():
    def forward(locate, x):
        grid = F.affine_grid(locate(x.flatten(1)).view(-1, 2, 3), x.size(), align_corners=False)
        return F.grid_sample(x, grid, align_corners=False)

    return Network(forward, nn.Linear(64, 6)), {"pixels": floats(1, 8, 8)}


def patches():
    layers = nn.Unfold(2, stride=2), nn.Conv1d(12, 12, 1), nn.Fold((8, 8), 2, stride=2)
    return nn.Sequential(*layers), {"pixels": floats(3, 8, 8)}


def perceptron():
    return nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.GLU(), nn.Linear(8, 3)), {"x": floats(10)}


def recommender():
    """Embeds each category, and takes the products of all pairs of features."""

    def forward(embed, dense, categories, x):
        features = torch.stack([dense(x), *(embed(column) for column in categories.unbind(1))], 1)
        rows, columns = torch.triu_indices(4, 4, 1)
        return (features @ features.transpose(1, 2))[:, rows, columns]

    return Network(forward, nn.Embedding(128, 8), nn.Linear(5, 8)), {
        "categories": token_ids()[:, :3],
        "x": floats(5),
    }


def experts():
    def forward(gate, bank, x):
        weights, chosen = gate(x).softmax(-1).topk(2)
        weights = torch.zeros(x.shape[0], 4).scatter(1, chosen, weights)
        return torch.einsum("ne,ned->nd", weights, bank(x).view(x.shape[0], 4, 3))

    return Network(forward, nn.Linear(6, 4), nn.Linear(6, 12)), {"x": floats(6)}


def assignment():
    def forward(layer, x):
        y = layer(x)
        y[:, :2] = y[:, :2].sigmoid()
        y[..., 3] = 0
        return y

    return Network(forward, nn.Linear(6, 5)), {"x": floats(6)}


MODELS = {
    "text-bert": partial(text, "bert", "AutoModelForSequenceClassification", **TINY),
    "text-roberta": partial(text, "roberta", **TINY),
    "text-distilbert": partial(text, "distilbert", dim=32, n_layers=1, n_heads=2, hidden_dim=48),
    "text-mpnet": partial(text, "mpnet", **TINY),
    "text-deberta": partial(text, "deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"], **TINY),
    "text-gpt2": partial(text, "gpt2", "AutoModelForSequenceClassification", n_embd=32, n_layer=1, n_head=2),
    "text-llama": partial(text, "llama", "AutoModelForCausalLM", num_key_value_heads=1, **TINY),
    "text-t5": partial(text, "t5", "AutoModelForTextEncoding", d_model=32, d_kv=8, d_ff=48, num_layers=1),
    "text-lstm": partial(recurrent, nn.LSTM),
    "text-gru": partial(recurrent, nn.GRU),
    "text-convolution": text_convolution,
    "text-encoder-layer": encoder_layer,
    "vision-resnet": partial(vision, "resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
    "vision-convnext": partial(vision, "convnext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "vision-vit": partial(vision, "vit", image_size=32, patch_size=8, **TINY),
    "vision-swin": partial(
        vision, "swin", image_size=32, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
    ),
    "vision-segformer": partial(
        vision, "segformer", "AutoModelForSemanticSegmentation", depths=[1] * 4, hidden_sizes=[8, 8, 10, 16]
    ),
    "vision-u-net": u_net,
    "vision-style-transfer": style_transfer,
    "vision-spatial-transformer": spatial_transformer,
    "vision-patches": patches,
    "tabular-perceptron": perceptron,
    "tabular-recommender": recommender,
    "tabular-experts": experts,
    "tabular-assignment": assignment,
    # These mix rows, and show that the check of independence can tell.
    "tabular-batch-statistics": lambda: (Network(lambda x: x - x.mean(0)), {"x": floats(6)}),
    "tabular-linear-upsampling": lambda: (nn.Upsample(scale_factor=2, mode="linear"), {"x": floats(2, 6)}),
    "text-sequence-first": lambda: (
        Network(lambda layer, x: layer(x), nn.TransformerEncoderLayer(8, 2, 8)),
        {"x": floats(5, 8)},
    ),
}


def export(build, dynamo, file):
    torch.manual_seed(0)
    model, feeds = build()
    free = {name: {0: "batch"} for name in feeds}
    for name in feeds.keys() & {"input_ids", "attention_mask"}:
        free[name][1] = "length"
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free.values())
    shapes = (shapes,) if isinstance(model, Network) else shapes
    options = {"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": free}
    inputs = tuple(torch.from_numpy(rows[:3]) for rows in feeds.values())
    torch.onnx.export(
        model.eval(), inputs, file, input_names=list(feeds), dynamo=dynamo, external_data=False, **options
    )
    return feeds


# PyTorch 2.13 fails to export the first two, and builds the traced number of rows into the third.
NOT_EXPORTABLE = {("text-t5", "dynamo"), ("vision-swin", "dynamo"), ("text-sequence-first", "torchscript")}

save_all(
    (f"{name}-{exporter}", partial(export, build, exporter == "dynamo"))
    for exporter in ("torchscript", "dynamo")
    for name, build in MODELS.items()
    if (name, exporter) not in NOT_EXPORTABLE
)
