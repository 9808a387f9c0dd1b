"""Exports small Keras models through tf2onnx, each from both Keras 2 and Keras 3."""

from functools import partial

import keras
import tensorflow as tf
import tf2onnx
import tf_keras
from saving import floats, save_all, token_ids


def recurrent(cell, masks, k, ids):
    x = k.layers.Embedding(128, 8, mask_zero=masks)(ids)
    return k.layers.Dense(3)(k.layers.Bidirectional(getattr(k.layers, cell)(8))(x))


def text_convolution(k, ids):
    x = k.layers.Conv1D(8, 3, padding="causal", dilation_rate=2)(k.layers.Embedding(128, 8)(ids))
    return k.layers.GlobalMaxPooling1D()(k.layers.LayerNormalization()(x))


def masked_mean(k, ids):
    return k.layers.GlobalAveragePooling1D()(k.layers.Embedding(128, 8, mask_zero=True)(ids))


def transformer(k, ids):
    x = k.layers.Embedding(128, 16)(ids)
    x = k.layers.LayerNormalization()(x + k.layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))
    x = k.layers.LayerNormalization()(x + k.layers.Dense(16, "swish")(x))
    return k.layers.Dense(3, "softmax")(x[:, -1])


def mobile_net(k, pixels):
    return k.applications.MobileNetV3Small(input_tensor=pixels, weights=None, classes=5, alpha=0.25).output


def u_net(k, pixels):
    near = k.layers.GroupNormalization(2)(k.layers.SeparableConv2D(4, 3, padding="same")(pixels))
    far = k.layers.Conv2D(4, 3, padding="same")(k.layers.MaxPooling2D()(near))
    grown = [k.layers.UpSampling2D(interpolation=mode)(far) for mode in ("nearest", "bilinear")]
    return k.layers.Conv2DTranspose(2, 3, 2, "same")(k.layers.Concatenate()([near, *grown]))


def preprocessing(k, pixels):
    x = k.layers.CenterCrop(12, 12)(k.layers.Resizing(16, 16)(k.layers.Rescaling(0.5)(pixels)))
    x = k.layers.LayerNormalization()(k.layers.DepthwiseConv2D(3)(k.layers.ZeroPadding2D()(x)))
    return k.layers.Dense(3)(k.layers.Flatten()(k.layers.Cropping2D(2)(x)))


def video(k, frames):
    x = k.layers.TimeDistributed(k.layers.Conv2D(4, 3))(frames)
    return k.layers.ConvLSTM2D(2, 3)(x)


def perceptron(k, x):
    """Without Normalization, whose mean and variance tf2onnx turns into inputs."""
    x = k.layers.Dense(8, "relu")(k.layers.Rescaling(0.5, -1)(x))
    x = k.layers.LayerNormalization()(k.layers.Dropout(0.1)(k.layers.BatchNormalization()(x)))
    return k.layers.Dense(1, "sigmoid")(x)


def two_towers(k, x):
    towers = [k.layers.UnitNormalization()(k.layers.Dense(4)(part)) for part in (x[:, :4], x[:, 4:])]
    return k.layers.Dot(1)(towers)


def forecaster(k, series):
    x = k.layers.LSTM(8, return_sequences=True)(k.layers.RepeatVector(4)(k.layers.GRU(8)(series)))
    return k.layers.TimeDistributed(k.layers.Dense(1))(k.layers.Attention()([x, x]))


def batch_statistics(k, x):
    return k.layers.Lambda(lambda x: x - tf.reduce_mean(x, 0), output_shape=x.shape[1:])(x)


IDS = token_ids().astype("int32")
MODELS = {
    "text-lstm": (partial(recurrent, "LSTM", False), IDS),
    "text-masked-lstm": (partial(recurrent, "LSTM", True), IDS),
    "text-masked-gru": (partial(recurrent, "GRU", True), IDS),
    "text-simple-rnn": (partial(recurrent, "SimpleRNN", False), IDS),
    "text-convolution": (text_convolution, IDS),
    "text-masked-mean": (masked_mean, IDS),
    "text-transformer": (transformer, IDS),
    "vision-mobilenet": (mobile_net, floats(32, 32, 3)),
    "vision-u-net": (u_net, floats(16, 16, 3)),
    "vision-preprocessing": (preprocessing, floats(20, 20, 3)),
    "vision-video": (video, floats(3, 8, 8, 1)),
    "tabular-perceptron": (perceptron, floats(10)),
    "tabular-two-towers": (two_towers, floats(10)),
    "tabular-forecaster": (forecaster, floats(6, 3)),
    "tabular-batch-statistics": (batch_statistics, floats(10)),
}


def export(k, build, rows, file):
    k.utils.set_random_seed(0)
    shape = (None,) if rows is IDS else rows.shape[1:]
    x = k.Input(shape, dtype=rows.dtype.name, name="x")
    model, signature = k.Model(x, build(k, x)), [tf.TensorSpec((None, *shape), rows.dtype, "x")]
    if k is keras:
        model(rows)
        model.export(str(file), format="onnx", input_signature=signature)
    else:
        tf2onnx.convert.from_function(tf.function(model), signature, output_path=str(file))
    return {"x": rows}


save_all(
    (f"{name}-keras{version}", partial(export, k, *model))
    for version, k in ((2, tf_keras), (3, keras))
    for name, model in MODELS.items()
)
