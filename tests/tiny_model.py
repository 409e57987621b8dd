"""TorchTitan's Llama 3, small enough for hundreds of steps in a test and for a checkpoint in the repository."""

from dataclasses import replace
from functools import partial

from titan_elastic.config.models import FLAVORS


def _sized(dim, depth, attn_backend, *, seq_len, parallelism):
    from torchtitan.models.llama3 import flavors

    heads, vocabulary = 2, 264
    debug = flavors.build_model_config("debugmodel", parallelism=parallelism, seq_len=seq_len)
    layers = flavors._build_llama3_layers(
        n_layers=depth,
        dim=dim,
        n_heads=heads,
        hidden_dim=2 * dim,
        rope=replace(debug.layers[0].attention.rope, dim=dim // heads),
        attn_backend=attn_backend,
        enable_sp=parallelism.enable_sequence_parallel,
    )
    return replace(
        debug,
        dim=dim,
        vocab_size=vocabulary,
        tok_embeddings=replace(debug.tok_embeddings, num_embeddings=vocabulary, embedding_dim=dim),
        norm=replace(debug.norm, normalized_shape=dim),
        lm_head=replace(debug.lm_head, in_features=dim, out_features=vocabulary),
        layers=layers,
    )


def register():
    from torchtitan.models.llama3 import flavors

    for name, dim, depth in (("tiny", 16, 2), ("small", 96, 2)):
        flavors.MODEL_FLAVORS[name] = (partial(_sized, dim, depth), 4096)
        FLAVORS["llama3"].append(name)


def recipe(flags=("--model.flavor=tiny", "--optimizer.lr=0.01", "--training.seq_len=64")):
    """For real processes, to which the flavor means nothing."""
    from titan_elastic.config.load import load_settings
    from titan_elastic.config.resolve import resolve
    from titan_elastic.titan.recipe import assemble

    if "tiny" not in FLAVORS["llama3"]:
        register()
    ours = assemble(resolve(load_settings(flags, recipe={}), 1, print))
    from torchtitan.trainer import Trainer

    ours.training.num_tokens_per_train_step = -1
    return Trainer.Config(model=ours.model, optim=ours.optim, loss=ours.loss, training=ours.training)
