import os
import sys

if os.environ.get("WITHOUT_TORCHTITAN"):  # As on a machine that has only torch and tests/device/requirements.txt.
    sys.modules |= dict.fromkeys(["torchtitan", "huggingface_hub", "matplotlib", "pyarrow", "tokenizers", "zstandard"])
