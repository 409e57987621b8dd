"""The models that a config may name. Listed here so that a typo is found without importing TorchTitan."""

FLAVORS: dict[str, list[str]] = {
    "llama3": ["debugmodel", "1B", "3B", "8B", "70B", "405B"],
    "qwen3": ["debugmodel", "0.6B", "1.7B", "4B", "8B", "14B", "32B"],
}
