"""Fuses attention, layer normalisation and GELU with the runtime's own optimiser. Runs in a worker."""

from opserve.optimize.editor import Editor

_ATTENTION = ("MultiHeadAttention",)
_LAYERS = ("BiasGelu", "FastGelu", "QuickGelu", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


def fuse_attention(editor: Editor) -> bool:
    return bool(editor.nodes("Softmax")) and _fuse(editor, _ATTENTION)


def fuse_layers(editor: Editor) -> bool:
    """Apart from attention, because on some processors these kernels are slower than the parts."""
    return bool(editor.nodes("Erf", "Gelu", "LayerNormalization", "ReduceMean")) and _fuse(editor, _LAYERS)


def _fuse(editor: Editor, wanted: tuple[str, ...]) -> bool:
    if not editor.nodes("MatMul"):
        return False
    # These take a second to import, with SymPy.
    from onnxruntime.transformers import optimizer
    from onnxruntime.transformers.fusion_options import FusionOptions

    options = FusionOptions("bert")
    options.enable_attention = wanted is _ATTENTION
    options.enable_skip_layer_norm = options.enable_bias_gelu = wanted is _LAYERS
    options.use_multi_head_attention = True  # which leaves the matrix products outside, to be quantised
    options.enable_embed_layer_norm = False  # it would change what a negative id means, for little gain
    editor.load({tensor.name for tensor in editor.model.graph.initializer})
    before = len(editor.nodes(*wanted, domain="com.microsoft"))
    fused = optimizer.optimize_by_fusion(editor.model, "bert", optimization_options=options)
    fused.topological_sort(is_deterministic=True)
    editor.adopt(fused.model)
    return len(editor.nodes(*wanted, domain="com.microsoft")) > before
