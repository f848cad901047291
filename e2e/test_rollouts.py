"""Uneven services roll under load, with and without a spare GPU. Each class runs beside the other."""

import pytest

from kube import uids

pytestmark = pytest.mark.timeout(1200)


def roll_twice(namespace, tiny, num_prefill, num_decode, gpu):
    count, name = num_prefill + num_decode, f"p{num_prefill}d{num_decode}"
    service = tiny(
        name, gpu=gpu, num_gpus=count + 2, prefill={"replicas": num_prefill}, decode={"replicas": num_decode}
    )
    pods, layout = namespace.wait_for_workers(name, count), {"options": {"page-size": 32}}
    with service.traffic(pause_s=1):
        service.apply(runtime=layout)
        pods = namespace.wait_for_workers(name, count, other_than=uids(pods))

    service.provide_gpus(count)
    service.models = ["tiny", "other"]
    with service.traffic(pause_s=1):
        service.apply(runtime=layout, model={"uri": "pvc://weights/other"})
        namespace.wait_for_workers(name, count, other_than=uids(pods), patience_s=600)
    assert service.check_answer()["model"] == "other"
    service.delete()


class TestOnePrefill:
    def test_the_kv_layout_and_then_the_model_change_with_no_failed_request(self, namespace, tiny):
        roll_twice(namespace, tiny, 1, 3, "nvidia.com/gpu")


class TestOneDecode:
    def test_the_kv_layout_and_then_the_model_change_with_no_failed_request(self, namespace, tiny):
        roll_twice(namespace, tiny, 3, 1, "splitserve.dev/rollout-gpu")
