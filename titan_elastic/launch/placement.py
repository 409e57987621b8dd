"""Finds a host's place in the job, from the variables that its scheduler sets."""

import os
import re
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass

from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput

_INDEXES = ("SLURM_PROCID", "JOB_COMPLETION_INDEX")
_OF_TORCHRUN = (
    "PET_NNODES",
    "PET_NODE_RANK",
    "PET_NPROC_PER_NODE",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
    "PET_STANDALONE",
    "PET_RDZV_BACKEND",
    "PET_RDZV_CONF",
    "PET_RDZV_ENDPOINT",
    "PET_RDZV_ID",
)
"""torchrun takes `PET_NAME` as the default of its flag `--name`. These say which hosts it meets, and where."""
_FIRST_HOST = re.compile(r"([^.]+-)0(\..+)?")


@dataclass(frozen=True)
class Placement:
    """What the scheduler says. Kubeflow's `PET_*` variables describe all the job's hosts, and not one replica."""

    index: int | None = None
    """This host's number among the job's hosts."""
    host_count: int | None = None
    """The number of hosts of all replicas. None also where the user numbers the replicas from an id of their own."""
    ranks_per_host: int | None = None
    first_host: str = ""

    def group_size(self, hosts_per_replica: int) -> int | None:
        """Gives the number of replicas, if the scheduler says how many hosts there are. Raises BadInput."""
        if self.host_count and self.host_count % hosts_per_replica:
            raise BadInput(
                f"The job has {self.host_count} hosts (PET_NNODES), "
                f"which is no multiple of --hosts-per-replica {hosts_per_replica}"
            )
        return self.host_count // hosts_per_replica if self.host_count else None

    def host_name(self, index: int, hosts: str | None) -> str:
        """Gives the name of the host with that index. `hosts` is a list, or a pattern with `{}`. Raises BadInput."""
        if hosts and "{}" in hosts:
            return hosts.replace("{}", str(index)).split(",")[0]
        if hosts and index < len(names := hosts.split(",")):
            return names[index]
        if not hosts and self.first_host and index == 0:
            return self.first_host
        # An Indexed Job numbers its pods' names. A PyTorchJob has a master, and workers that count from 0 again.
        if not hosts and (match := _FIRST_HOST.fullmatch(self.first_host)):
            stem, domain = match[1], match[2] or ""
            if stem.endswith("-master-"):
                return f"{stem.removesuffix('master-')}worker-{index - 1}{domain}"
            return f"{stem}{index}{domain}"
        raise BadInput(f"A replica of several hosts needs --hosts, with the name of host {index}")


def take_placement(environ: MutableMapping[str, str] = os.environ) -> Placement:
    """Reads the variables, and removes those that would make torchrun join all hosts into one replica.

    Raises BadInput for an index that is no number.
    """
    index = _index(environ, _INDEXES)
    kubeflow = {name: environ.pop(name) for name in _OF_TORCHRUN if name in environ}
    if "PET_NODE_RANK" not in kubeflow or environ.get("SLURM_PROCID"):
        return Placement(index)
    hosts, ranks = _count(kubeflow.get("PET_NNODES", "")), _count(kubeflow.get("PET_NPROC_PER_NODE", ""))
    if hosts == 1:  # It may be one of many such jobs, so its id and the group's size are for the user to give.
        return Placement(index, ranks_per_host=ranks)
    return Placement(
        index=_index(kubeflow, ["PET_NODE_RANK"]),
        host_count=None if environ.get(environment.REPLICA_ID) else hosts,
        ranks_per_host=ranks,
        first_host=kubeflow.get("PET_MASTER_ADDR", ""),
    )


def _index(environ: Mapping[str, str], names: Sequence[str]) -> int | None:
    numbers = (environment.number(name, environ) for name in names)
    return next((int(number) for number in numbers if number is not None), None)


def _count(text: str) -> int | None:
    """Gives None for what else torchrun takes: a range of hosts, or a word such as "auto" for the ranks."""
    return int(text) if text.isdecimal() else None
