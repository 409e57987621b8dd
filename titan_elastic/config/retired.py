"""Keys of earlier TorchTitan releases that have no counterpart. Each is accepted while it is switched off."""

from typing import Any, NamedTuple

from titan_elastic.config.errors import BadInput


class Retired(NamedTuple):
    kind: Any
    off: tuple[Any, ...] | None
    """The values that ask for nothing. None: all do, because what the key belongs to is refused."""
    why: str
    harmless: bool = False
    """Whether any other value gets a warning and not a refusal, since the model is trained the same."""


_RECIPE = "Write a Python recipe, and pass it with --module and --config"
_LOADER = "TorchTitan 0.4's loader reads ahead in a thread, has no worker processes, and pins memory by itself"
_CONVERTER = Retired(object, None, "It belongs to a converter, and `model.converters` must be empty")
_FLOAT8 = "enable_fsdp_float8_all_gather precompute_float8_dynamic_scale_for_fsdp recipe_name filter_fqns emulate"
_MX = "mxfp8_dim1_cast_kernel_choice recipe_name filter_fqns"
_BUDGET = Retired(object, None, 'It belongs to `mode = "memory_budget"`, which is refused')
_CUSTOM = Retired(
    str, ("", "torchtitan.components.ft.config"), f"TorchTitan 0.4 has no custom config classes. {_RECIPE}"
)

RETIRED: dict[str, Retired] = {
    "job.config_file": Retired(str | None, (None, ""), "It counts only as a flag", harmless=True),
    "job.use_for_integration_test": Retired(bool, None, "It chose files for TorchTitan's own tests"),
    "job.custom_config_module": _CUSTOM,
    "experimental.custom_args_module": _CUSTOM,
    "experimental.custom_import": Retired(str, ("",), f"TorchTitan 0.4 has no registry to import into. {_RECIPE}"),
    "model.converters": Retired(
        list[str],
        ([],),
        "TorchTitan 0.4 dropped float8 (FP8), and configures MXFP8 and NVFP4 in Python only. "
        "Set it to [] to train unquantized, or write a Python recipe",
    ),
    "model.norm_type": Retired(str, ("rmsnorm", "fused_rmsnorm", "compiled_rmsnorm"), "The models use RMSNorm only"),
    "optimizer.early_step_in_backward": Retired(
        bool, (False,), "It would change the weights before the replicas have agreed on the step. Turn it off"
    ),
    **{
        f"{section}.dataloader.{key}": Retired(kind, (off,), _LOADER, harmless=True)
        for section in ("training", "validation")
        for key, kind, off in (
            ("num_workers", int, 0),
            ("persistent_workers", bool, False),
            ("pin_memory", bool, False),
            ("prefetch_factor", int | None, None),
        )
    },
    "parallelism.disable_loss_parallel": Retired(
        bool, (False,), "Under tensor parallelism, TorchTitan 0.4 always shards the loss", harmless=True
    ),
    "parallelism.pipeline_parallel_expert_parallel_overlap": Retired(
        bool, (True,), "TorchTitan 0.4 decides that itself", harmless=True
    ),
    "parallelism.expert_tensor_parallel_degree": Retired(
        int,
        (1,),
        "TorchTitan 0.4 never splits an expert. Set it to 1, and raise parallelism.expert_parallel_degree. "
        "That is done for you where it equals parallelism.tensor_parallel_degree",
    ),
    "parallelism.enable_compiled_autograd": Retired(
        bool, (False,), "TorchTitan 0.4 compiles only the regions that a model marks", harmless=True
    ),
    "parallelism.pipeline_parallel_split_points": Retired(
        list[str], ([],), "List each stage's modules in parallelism.module_fqns_per_model_part"
    ),
    "parallelism.expert_parallel_comm_backend": Retired(
        str, ("standard",), f"TorchTitan 0.4 chooses a dispatcher in Python only. {_RECIPE}"
    ),
    "checkpoint.enable_ft_dataloader_checkpoints": Retired(
        bool, (True,), "The data positions are small, and always saved", harmless=True
    ),
    "checkpoint.interval_type": Retired(str, ("steps",), 'checkpoint.interval counts steps, or is "auto"'),
    "checkpoint.exclude_from_loading": Retired(
        list[str],
        ([],),
        "It would apply at every restart. To start from the weights alone, use checkpoint.initial_load_path",
    ),
    "checkpoint.load_only": Retired(
        bool,
        (False,),
        "Use checkpoint.initial_load_path, with a long checkpoint.interval and resilience.disable_last_saving",
    ),
    "checkpoint.create_seed_checkpoint": Retired(
        bool, (False,), "Make one with `torchtitan.train`, and name it in checkpoint.initial_load_path"
    ),
    "activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns": Retired(
        list[str], (["moe.router.gate"], []), "TorchTitan 0.4 has a fixed list of what to recompute", harmless=True
    ),
    "activation_checkpoint.early_stop": Retired(bool, (False,), "TorchTitan 0.4 decides that itself", harmless=True),
    "activation_checkpoint.preserve_rng_state": Retired(
        bool, (False,), "TorchTitan 0.4 cannot, and its models draw no random numbers in a block", harmless=True
    ),
    "activation_checkpoint.debug": Retired(bool, (False,), "TorchTitan 0.4 has no such mode. Turn it off"),
    "activation_checkpoint.memory_budget": _BUDGET,
    "activation_checkpoint.visualize_memory_budget_pareto": _BUDGET,
    "compile.backend": Retired(str, ("inductor",), "TorchTitan 0.4 compiles with inductor only. Leave it out"),
    **{
        f"{table}.{key}": _CONVERTER
        for table, keys in {
            "quantize.linear.float8": _FLOAT8,
            "quantize.linear.mx": _MX,
            "quantize.grouped_mm.float8": "fqns",
            "quantize.grouped_mm.mx": "recipe_name fqns",
            "float8": f"{_FLOAT8} force_recompute_fp8_weight_in_bwd moe_fqns_prototype",
            "mx": f"{_MX} use_fp8_dim1_cast_triton_kernel moe_fqns_prototype",
        }.items()
        for key in keys.split()
    },
    "float8.enable_float8_linear": Retired(bool, (False,), "TorchTitan 0.4 dropped float8 (FP8). Turn it off"),
    "comm.mode": Retired(
        str, ("default",), "Nothing can be trained on a fake backend. Use `torchtitan.train` for that"
    ),
    "memory_estimation.enable": Retired(bool, (False,), "TorchTitan 0.4 has no estimator. Turn it off"),
    "memory_estimation.disable_fake_mode": Retired(bool, None, "It belongs to the estimator"),
    "fault_tolerance.use_async_quorum": Retired(
        bool, (False,), "The quorum comes before the step, so that a heal never sees half of one", harmless=True
    ),
}
MOVED = {
    "training.seed": "debug.seed",
    "training.deterministic": "debug.deterministic",
    "training.debug_moe_force_load_balance": "debug.moe_force_load_balance",
    "training.compile": "compile.enable",
    "experimental.enable_compiled_autograd": "parallelism.enable_compiled_autograd",
    "job.print_args": "job.print_config",
    "checkpoint.enable_checkpoint": "checkpoint.enable",
    "checkpoint.model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.last_save_model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.initial_load_model_weights_only": "checkpoint.initial_load_model_only",
    "lr_scheduler.lr_min": "lr_scheduler.min_lr_factor",
    "memory_estimation.enabled": "memory_estimation.enable",
    "training.batch_size": "training.local_batch_size",
    "training.data_parallel_degree": "parallelism.data_parallel_shard_degree",
    "training.enable_float8_linear": "float8.enable_float8_linear",
    "validation.enabled": "validation.enable",
    "training.warmup_steps": "lr_scheduler.warmup_steps",
    **{
        f"{section}.{key}": f"parallelism.{key}"
        for section, keys in {
            "training": "data_parallel_replicate_degree data_parallel_shard_degree tensor_parallel_degree",
            "experimental": "pipeline_parallel_degree context_parallel_degree enable_async_tensor_parallel",
        }.items()
        for key in keys.split()
    },
}
"""Maps the names of keys from before TorchTitan 0.2.2 to the present ones."""


def objection(name: str, value: Any) -> str | None:
    """Gives a warning for a retired key's value, or None if it asks for nothing. Raises BadInput if it is refused."""
    key = RETIRED[name]
    if key.off is None or (value.lower() if isinstance(value, str) else value) in key.off:
        return None
    if not key.harmless:
        raise BadInput(f"{name} = {value!r} is not supported. {key.why}")
    return f"{name} = {value!r} has no effect. {key.why}"
