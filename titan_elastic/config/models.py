"""The models that a config may name. Listed here so that a typo is found without importing TorchTitan."""

FLAVORS: dict[str, list[str]] = {
    name: flavors.split()
    for name, flavors in {
        "deepseek_v3": "debugmodel 16B 236B 671B",
        "deepseek_v4": "debugmodel deepseek_v4_flash deepseek_v4_pro",
        "gpt_oss": "debugmodel 20b 120b",
        "kimi_k2_7": "debugmodel moonlight-16B-A3B Kimi-VL-A3B Kimi-K2.5",
        "kimi_k3": "debugmodel Kimi-K3",
        "llama3": "debugmodel debugmodel_mxfp8 1B 3B 8B 70B 405B",
        "muse_glimmer": "debugmodel debugmodel_mm 30B 30B_mm",
        "muse_spark": "debugmodel debugmodel_mm 816B-A42B 816B-A42B_mm",
        "qwen3": "debugmodel debugmodel_moe 0.6B 1.7B 4B 8B 14B 32B 30B-A3B 235B-A22B",
        "qwen3_5": "debugmodel debugmodel_moe 0.8B 2B 4B 9B 27B 35B-A3B 122B-A10B 397B-A17B",
        "qwen3_6": "debugmodel debugmodel_moe 27B 35B-A3B",
        "qwen3_8": "debugmodel debugmodel_moe 27B 2.4T-A95B",
    }.items()
}
# The names of TorchTitan 0.2.
FORMER_NAMES = {"llama3_ft": "llama3"}
ATTENTION_SUFFIXES = {"_flex_attn": "flex", "_flex": "flex", "_varlen_attn": "varlen", "_varlen": "varlen"}
RENAMED_MODULES = {"output": "lm_head"}
SHAPE_KEYS = ("n_layers", "n_dense_layers", "dim", "n_heads", "n_kv_heads", "head_dim", "hidden_dim")
OTHER_MODEL_ARGUMENTS = frozenset(
    """multiple_of ffn_dim_multiplier norm_eps qk_norm depth_init enable_weight_tying eos_id max_seq_len max_batch_size
    use_flex_attn attn_mask_type rope_theta rope_scaling_args rope_factor original_seq_len beta_fast beta_slow mscale
    inter_dim moe_enabled moe_inter_dim moe_args n_expert_groups n_limited_groups
    q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim""".split()  # noqa: SIM905
)
"""The other arguments of TorchTitan 0.2's models, which Primus lets a file set, and which no setting here changes."""


def split_flavor(flavor: str) -> tuple[str, str | None]:
    """Gives the flavor in TorchTitan 0.4, and the attention backend that its suffix asks for."""
    suffix = next((suffix for suffix in ATTENTION_SUFFIXES if flavor.lower().endswith(suffix)), "")
    return flavor[: len(flavor) - len(suffix)], ATTENTION_SUFFIXES.get(suffix)


def shape_keys(name: str, flavor: str) -> tuple[str, ...]:
    """Gives the keys of `[model]` that can change the shape of that flavor."""
    grouped = ("n_layers", "dim", "n_heads", "n_kv_heads")
    has_experts = "moe" in flavor or "-A" in flavor
    return {
        "llama3": grouped,
        "qwen3": (*grouped, "head_dim", *(() if has_experts else ("hidden_dim",))),
        "deepseek_v3": ("n_layers", "n_dense_layers", "dim", "n_heads"),
        "gpt_oss": ("n_layers", "dim"),
    }.get(FORMER_NAMES.get(name, name), ())
