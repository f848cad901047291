"""InferenceServices for tests, and invalid ones that `render` and the API server must both refuse."""

import copy


def service_resource(name="chat", **sections):
    """The seven-line resource. Each keyword replaces a section of its spec, and None removes one."""
    spec = {
        "model": {"uri": "hf://HuggingFaceTB/SmolLM2-135M-Instruct"},
        "prefill": {"replicas": 1},
        "decode": {"replicas": 1},
    } | sections
    return {
        "apiVersion": "splitserve.dev/v1alpha1",
        "kind": "InferenceService",
        "metadata": {"name": name},
        "spec": copy.deepcopy({section: value for section, value in spec.items() if value is not None}),
    }


# Each with the field that the refusal must name.
AGAINST_THE_SCHEMA = {
    "no model": (service_resource(model=None), "spec.model"),
    "no decode": (service_resource(decode=None), "spec.decode"),
    "no scheme": (service_resource(model={"uri": "acme/chat"}), "spec.model.uri"),
    "unknown scheme": (service_resource(model={"uri": "ftp://acme/chat"}), "spec.model.uri"),
    "relative file": (service_resource(model={"uri": "file://models/chat"}), "spec.model.uri"),
    "parent folder": (service_resource(model={"uri": "pvc://claim/a/.."}), "spec.model.uri"),
    "revision of a folder": (service_resource(model={"uri": "pvc://claim/a", "revision": "main"}), "spec.model"),
    "draft with no scheme": (
        service_resource(model={"uri": "hf://a/b", "draft": {"uri": "a/c"}}),
        "spec.model.draft.uri",
    ),
    "unquoted revision": (service_resource(model={"uri": "hf://a/b", "revision": 1234567}), "spec.model.revision"),
    "negative count": (service_resource(decode={"replicas": -1}), "spec.decode.replicas"),
    "quoted count": (service_resource(decode={"replicas": "2"}), "spec.decode.replicas"),
    "no rank": (service_resource(decode={"parallelism": {"tensor": 0}}), "spec.decode.parallelism.tensor"),
    "no router": (service_resource(router={"replicas": 0}), "spec.router.replicas"),
    "unknown policy": (service_resource(router={"policy": "random"}), "spec.router.policy"),
    "deadline with no unit": (service_resource(rollout={"progressDeadline": "30"}), "spec.rollout.progressDeadline"),
    "no surge": (service_resource(rollout={"maxSurge": 0}), "spec.rollout.maxSurge"),
    "misspelt field": (service_resource(decode={"replica": 2}), "spec.decode.replica"),
    "unknown accelerator": (service_resource(runtime={"accelerator": "tpu"}), "spec.runtime.accelerator"),
    "reserved label": (
        service_resource(decode={"pod": {"labels": {"splitserve.dev/role": "x"}}}),
        "spec.decode.pod.labels",
    ),
    "fraction of a core as a number": (
        service_resource(decode={"pod": {"resources": {"limits": {"cpu": 0.5}}}}),
        "spec.decode.pod.resources.limits.cpu",
    ),
    "count and autoscaler": (service_resource(decode={"replicas": 1, "autoscaling": {"max": 2}}), "spec.decode"),
    "no ceiling": (service_resource(decode={"autoscaling": {"min": 2}}), "spec.decode.autoscaling"),
    "floor above ceiling": (service_resource(decode={"autoscaling": {"min": 3, "max": 2}}), "spec.decode.autoscaling"),
    "two autoscalers": (
        service_resource(prefill={"autoscaling": {"external": True, "max": 2}}),
        "spec.prefill.autoscaling",
    ),
    "the other role's signal": (
        service_resource(prefill={"autoscaling": {"max": 2, "kvUsage": 0.5}}),
        "spec.prefill.autoscaling.kvUsage",
    ),
    "no KV at all": (
        service_resource(decode={"autoscaling": {"max": 2, "kvUsage": 0}}),
        "spec.decode.autoscaling.kvUsage",
    ),
    "all traffic as a step": (
        service_resource(rollout={"steps": [{"traffic": 100, "hold": "1m"}]}),
        "spec.rollout.steps[0].traffic",
    ),
    "long name": (service_resource("a" * 37), "metadata.name"),
    "name with a dot": (service_resource("llama-3.1"), "metadata.name"),
}
