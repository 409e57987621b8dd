"""A TorchTitan recipe, and the same made elastic. It runs on a CPU, from the root of the repository, in either way:

titan-elastic launch --replicas 2 --module examples.elastic_llama3 --config elastic
torchrun -m torchtitan.train --module examples.elastic_llama3 --config elastic
"""

from torchtitan.components.data import ConcatThenSplitPackingConfig, HuggingFaceStreamingSource, SingleDatasetConfig
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from titan_elastic.recipe import make_elastic


def plain() -> Trainer.Config:
    config = llama3_debugmodel(seq_len=128)
    config.dump_folder = "outputs/recipe"
    config.training.num_tokens_per_microbatch_per_dp_rank = 256
    config.training.mixed_precision_param = "float32"
    source = HuggingFaceStreamingSource.Config(
        path="text", split="train", load_dataset_kwargs={"data_files": "docs/*.md"}
    )
    text = SingleDatasetConfig(
        source=source, processor=TextProcessor.Config(), post_filters=(lambda row: row is not None,)
    )
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=text)
    return config


def elastic() -> Trainer.Config:
    return make_elastic(
        plain(),
        model={"hf_assets_path": None},  # Bytes as tokens. Leave this out to keep the recipe's tokenizer.
        checkpoint={"enable": True, "interval": 5},
        resilience={"exit_signal_handler": True, "inprocess_restart": True, "enable_ft_package": True},
    )
