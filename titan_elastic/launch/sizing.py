"""Works out which replicas a job of some size needs, and which of them are spares."""

from collections.abc import Sequence

from titan_elastic.config.errors import BadInput
from titan_elastic.config.live import SIZE
from titan_elastic.config.resolve import group_size
from titan_elastic.config.schema import Settings
from titan_elastic.job import stored_commands
from titan_elastic.job.folder import RunFolder
from titan_elastic.protocol.commands import latest_on
from titan_elastic.protocol.exits import Exit, sent_away
from titan_elastic.protocol.shares import Size, size_of

AS_A_SPARE = "--fault_tolerance.spare=true"


def check_spares(spares: int, settings: Settings) -> None:
    """Raises BadInput unless the job can have that many spares."""
    ft = settings.fault_tolerance
    if spares and not ft.enable:
        raise BadInput(f"--spares {spares} needs fault_tolerance.enable = true")
    if spares and ft.spare:
        raise BadInput(f"--spares {spares} chooses the spares. Leave fault_tolerance.spare out")
    if spares and not (ft.group_size or ft.max_replica_size):
        raise BadInput(f"--spares {spares} needs the number of members. Set fault_tolerance.group_size")
    if spares and (ft.max_replica_size or 0) > (members := ft.group_size or ft.min_replica_size):
        raise BadInput(
            f"fault_tolerance.max_replica_size is {ft.max_replica_size}, so --spares {spares} would train beside the "
            f"{members} replicas, and not stand by. Leave one of them out"
        )


def members_among(replicas: int, spares: int) -> int:
    """Gives the group's size in a job of so many replicas in all. Raises BadInput."""
    if spares >= replicas:
        raise BadInput(f"--spares {spares} leaves no member, since it counts among the job's {replicas} replicas")
    return replicas - spares


def stored_resize(settings: Settings) -> Size | None:
    """Reads the size that a `ctl resize` has left, unless the settings have changed it since. Raises OSError."""
    commands = stored_commands.read(RunFolder(settings).path)
    resize = latest_on(commands, SIZE)
    holds = settings.fault_tolerance.enable and resize.instead_of == group_size(settings) and not resize.is_an_edit
    return size_of(settings, commands) if holds else None


def as_sent_away(why: Exit, replica: int, resized: Size | None) -> Exit:
    """Turns the refusal of an id that a resize has excluded into a drain.

    The job cannot tell a replica that was away during the resize from one with a mistyped id. A scheduler would answer
    the refusal by ending the replicas beside it.
    """
    if why.refused_for == "settings" and resized and resized.excludes(replica, spare=False):
        return sent_away(resized.most)
    return why


def ids_to_run(size: int, spares: int, present_spares: Sequence[int]) -> list[int]:
    """Gives the ids of `size` members, and then those of the spares. Of `present_spares`, the first are kept."""
    kept = [replica for replica in present_spares if replica >= size][:spares]
    free = [replica for replica in range(size, size + spares) if replica not in kept]
    return [*range(size), *kept, *free[: spares - len(kept)]]
