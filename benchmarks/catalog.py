"""Every benchmark, with its function. That takes a scratch folder, and returns its measurements by name."""

BENCHMARKS = {
    "steps": "steps.without_faults",
    "turns": "steps.taking_turns",
    "stalls": "stalls.on_loopback",
    "following": "stalls.at_a_rejoin",
    "spares": "spares.costs",
    "kills": "kills.against_peers",
    "goodput": "kills.taking_turns",
    "traces": "traces.against_peers",
    "heals": "heals.against_peers",
    "link": "steps.over_a_slow_link",
    "cut": "cuts.one_link",
    "watching": "steps.cost_of_watching",
    "collectors": "collectors.that_fail",
    "scale": "scale.with_size",
    "device": "device.against_stock",
    "methods": "methods.loss_against_bytes",
    "methods-tuning": "methods.on_the_tuning_text",
    "methods-link": "methods_link.time_to_a_loss",
    "slowest": "slowest.with_a_slow_replica",
    "sync-bytes": "sync_bytes.by_cause",
    "recovery": "recovery.after_faults",
    "export": "exports.memory_against_size",
    "saves": "saves.blocking_against_async",
    "s3": "object_storage.against_plain_transfers",
    "rejoin": "data.rejoin_against_steps",
    "corpus": "data.rejoin_against_size",
    "fixed": "data.fixed_batch_against_clean",
    "exact": "exact.against_fixed",
    "pace": "exact.with_a_slow_member",
    "checks": "exact.cross_checks",
    "report": "report.a_million_steps",
}


class CannotRun(Exception):
    """A benchmark raises this where the machine lacks something that it needs. The message says what."""
