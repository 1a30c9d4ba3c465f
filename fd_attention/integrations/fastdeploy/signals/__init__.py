"""Tells FastDeploy's cache messager which layers of a prefill are in the cache. See docs/signals.md."""
