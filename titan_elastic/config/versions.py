"""The upstream releases that this one works with. With others, an import fails, or a private name has moved."""

from importlib import metadata

from titan_elastic.config.errors import BadInput

EXACTLY = {"torch": "2.15.0", "torchtitan": "0.4.0", "torchft-nightly": "2026.10.26"}
BELOW = {"opentelemetry-sdk": "1.46", "tokenizers": "1"}


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def problem_with(package: str) -> str | None:
    found = installed(package)
    if package in EXACTLY:
        wanted, fits = f"{package}=={EXACTLY[package]}", (found or "").partition("+")[0] == EXACTLY[package]
    else:
        wanted, fits = f"{package}<{BELOW[package]}", found is not None and _numbers(found) < _numbers(BELOW[package])
    if package == "torchft-nightly" and (stable := installed("torchft")):
        fix = f'pip uninstall torchft && pip install --force-reinstall --no-deps "{wanted}"'
        return f"torchft {stable} has the same files as {package}. Run: {fix}"
    has = f"{package} {found} is not supported" if found else f"{package} is not installed"
    return None if fits else f'{has}. Run: pip install "{wanted}"'


def check_versions() -> None:
    if problems := [problem for package in (*EXACTLY, *BELOW) if (problem := problem_with(package))]:
        raise BadInput("; ".join(problems))


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2] if part.isdecimal()]
