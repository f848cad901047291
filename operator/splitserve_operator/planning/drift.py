"""Decides whether an object needs applying, so that a service at rest costs no writes."""

import copy
from typing import Any

from kubernetes.utils import parse_quantity

from splitserve_operator.manifests import GROUP, Manifest, dig, digest
from splitserve_operator.planning.actions import Apply

# Comparing fields finds what someone else changed, but not a field that we no longer want. The hash finds that.
APPLIED_HASH_ANNOTATION = f"{GROUP}/applied-hash"


def converge(desired: Manifest, existing: Manifest | None) -> list[Apply]:
    desired_hash = digest(desired)
    is_ours = dig(existing, "metadata", "annotations", APPLIED_HASH_ANNOTATION) == desired_hash
    if is_ours and _is_within(desired, existing):
        return []
    manifest = copy.deepcopy(desired)
    manifest["metadata"].setdefault("annotations", {})[APPLIED_HASH_ANNOTATION] = desired_hash
    if existing is None:
        return [Apply(manifest, "missing")]
    manifest["metadata"]["uid"] = existing["metadata"]["uid"]
    return [Apply(manifest, "drifted" if is_ours else "outdated")]


def _is_within(wanted: Any, actual: Any) -> bool:
    """The API server adds defaults, drops zero values and rewrites quantities; none of that is a difference."""
    if wanted == actual:
        return True
    if isinstance(wanted, dict):
        return all(_is_within(value, dig(actual, key)) for key, value in wanted.items())
    if isinstance(wanted, list):
        if all(isinstance(item, str) for item in wanted):
            return bool(wanted == (actual or []))
        return all(any(_is_within(item, other) for other in actual or []) for item in wanted)
    if actual is None:
        return not wanted
    return _is_same_quantity(wanted, actual)


def _is_same_quantity(left: Any, right: Any) -> bool:
    try:
        return bool(parse_quantity(left) == parse_quantity(right))
    except ValueError:
        return False
