import os
import sys

if os.environ.get("WITHOUT_TORCHTITAN"):  # As on a machine for tests/device, where it may not import.
    sys.modules["torchtitan"] = None
