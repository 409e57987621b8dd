"""Failure traces: what they do to a job's replicas, and a model of what that costs."""
