"""`python -m tests.settings_page` writes docs/settings.md from the schema."""

import itertools
import json
from pathlib import Path

from titan_elastic.config.retired import RETIRED
from titan_elastic.config.schema import keys

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
INTRODUCTION = """# Settings

Settings come from a [TOML or YAML file](configs.md) (`--job.config_file FILE`) and from flags (`--section.key VALUE`).
A flag beats the file, and the file beats the default. `titan-elastic config` checks them, and prints JSON.

A flag may use `-` for `_`, and `=` for the space. A bare boolean flag is true, and `--section.no-key` is false. A list
is `a b`, `a,b` or `[a, b]`. `none` unsets a key. A key that is not listed here is refused, unless
it is [an earlier TorchTitan's name](configs.md#torchtitan-02-files) for one that is.

| Environment variable | Meaning |
|---|---|
| `TORCHFT_LIGHTHOUSE` | The lighthouse, as `http://HOST:PORT` or `file://PATH`. Unset, a lone replica embeds one. |
| `TITAN_ELASTIC_SECRET` | The job's secret, of 16 characters or more. Unset, it is kept in `RUN_DIR/job/secret`. |
| `TITAN_ELASTIC_START_TIME` | Unix time of the allocation's start, for `resilience.exit_duration_in_mins`. |
| `TITAN_ELASTIC_REPLICA_ID`, `TITAN_ELASTIC_GROUP_SIZE` | Those keys of `[fault_tolerance]`. A flag beats them. |
| `OTEL_*` | [Telemetry](watching.md#opentelemetry). |
| `SUBMIT_SCRIPTS` | The folder that holds the AutoResume hook. |
"""


def render():
    lines = [INTRODUCTION]
    for section, fields in itertools.groupby(keys().items(), key=lambda item: item[0].split(".")[0]):
        lines += [f"## `[{section}]`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for name, field in fields:
            default = "unset" if field.default is None else f"`{json.dumps(field.default)}`"
            lines.append(f"| `{name.split('.')[1]}` | {default} | {' '.join(field.description.split())} |")
        lines.append("")
    lines += ["## Keys of TorchTitan 0.2 with no counterpart", "", "| Key | Accepted | Otherwise |", "|---|---|---|"]
    for name, key in RETIRED.items():
        accepted = "any value" if key.off is None else ", ".join(f"`{json.dumps(value)}`" for value in key.off)
        otherwise = "" if key.off is None else "A warning. " if key.harmless else "Refused. "
        lines.append(f"| `{name}` | {accepted} | {otherwise}{key.why}. |")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PAGE.write_text(render())
