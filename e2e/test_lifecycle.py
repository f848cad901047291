"""One service with a tiny model, through failures and edits."""

import base64
import copy
import tarfile

import httpx
import pytest

from kube import condition, label, name_of, splitserve, uids, wait_for


@pytest.fixture(scope="module")
def service(tiny):
    return tiny("tiny", gpu="splitserve.dev/lifecycle-gpu", num_gpus=4)


@pytest.fixture(autouse=True)
def _healthy_service(namespace, service):
    namespace.wait_for_workers("tiny", 2)


def test_a_workers_threads_follow_its_cpu_limit(namespace):
    name = namespace.pods("tiny")[0]["metadata"]["name"]
    assert namespace.kubectl("exec", name, "--", "printenv", "OMP_NUM_THREADS").stdout == "1\n"


def test_an_evicted_pod_is_replaced_in_its_slot_while_the_budget_protects_the_other_role(namespace, service):
    (old,), decode = namespace.pods("tiny", "prefill"), namespace.pods("tiny", "decode")
    with service.traffic():
        wait_for("an eviction to be allowed", lambda: namespace.evict(old).returncode == 0)
        assert "disruption budget" in namespace.evict(decode[0]).stderr
        namespace.wait_for_workers("tiny", 2, other_than=uids([old]))
    (new,) = namespace.pods("tiny", "prefill")
    assert new["metadata"]["name"] != old["metadata"]["name"]
    assert (label(new, "dp-rank"), label(new, "revision")) == ("0", label(old, "revision"))
    assert uids(namespace.pods("tiny", "decode")) == uids(decode)
    wait_for("KV to come from the new pod", lambda: service.check_answer()["cached_tokens_details"]["peer"])


def test_killed_workers_are_named_in_the_status_and_come_back(namespace, service):
    pods = namespace.pods("tiny")
    for pod in pods:
        service.kill(pod)
    message = condition(namespace.wait_for_condition("tiny", "Reconciling", "Crashed"), "Reconciling")["message"]
    assert any(f"{name_of(pod)} exited with code 137" in message for pod in pods)
    namespace.wait_for_workers("tiny", 2)
    service.check_answer()


def test_a_failed_pod_is_replaced(namespace, service):
    (pod,) = namespace.pods("tiny", "decode")
    # The kubelet ends a pod that is past its deadline just as it ends one that it evicts.
    namespace.kubectl("patch", "pod", pod["metadata"]["name"], "-p", '{"spec": {"activeDeadlineSeconds": 1}}')
    namespace.wait_for_workers("tiny", 2, other_than=uids([pod]))
    service.check_answer()


def test_editing_prefill_rolls_it_alone_with_no_failed_request(namespace, service):
    prefill, decode = namespace.pods("tiny", "prefill"), namespace.pods("tiny", "decode")
    with service.traffic():
        namespace.apply(service.resource(prefill={"options": {"chunked-prefill-size": 32}}))
        wait_for("the new pod to start beside the old", lambda: len(namespace.pods("tiny", "prefill")) == 2)
        namespace.wait_for_workers("tiny", 2, other_than=uids(prefill))
    assert "--chunked-prefill-size=32" in namespace.pods("tiny", "prefill")[0]["spec"]["containers"][0]["args"]
    assert uids(namespace.pods("tiny", "decode")) == uids(decode)
    wait_for("the old revision to go", lambda: len(namespace.list("controllerrevisions")) == 2)


def test_a_broken_image_stalls_while_the_old_pods_answer_and_a_revert_keeps_them(namespace, service):
    working, pods = namespace.get("ssvc", "tiny")["spec"], namespace.pods("tiny")
    with service.traffic():
        namespace.apply(service.resource(runtime={"image": "localhost/splitserve:no-such-tag"}))
        assert "localhost/splitserve:no-such-tag" in namespace.wait_for_stall("tiny", "ImagePullFailed")
        assert condition(namespace.get("ssvc", "tiny"), "Available")
        status = splitserve("status", "-n", namespace.name)
        assert (status.returncode, "tiny: Stalled (ImagePullFailed)" in status.stdout) == (1, True), status
        events = ("events", "--for=inferenceservices.splitserve.dev/tiny", "--types=Warning")
        wait_for("the event", lambda: "ImagePullFailed" in namespace.kubectl(*events).stdout)
        namespace.apply(service.resource() | {"spec": working})
        assert uids(namespace.wait_for_workers("tiny", 2)) == uids(pods)


def test_while_the_new_revisions_pods_are_refused_a_lost_pod_comes_back_on_the_old_one(namespace, service):
    working, (old,) = namespace.get("ssvc", "tiny")["spec"], namespace.pods("tiny", "decode")
    mistyped = copy.deepcopy(working)
    mistyped["decode"]["pod"]["tolerations"] = [{"kye": "a", "operator": "Exists"}]
    namespace.apply(service.resource() | {"spec": mistyped})
    try:
        namespace.wait_for_stall("tiny", "Refused")
        namespace.kubectl("delete", "pod", old["metadata"]["name"])
        (new,) = wait_for("a replacement", lambda: namespace.pods("tiny", "decode"))
        assert label(new, "revision") == label(old, "revision")
    finally:
        namespace.apply(service.resource() | {"spec": working})
    assert uids([new]) < uids(namespace.wait_for_workers("tiny", 2))
    service.check_answer()


def test_a_revision_whose_kv_does_not_move_gets_no_request_and_says_why(namespace, service):
    working, pods = namespace.get("ssvc", "tiny")["spec"], namespace.pods("tiny")
    impatient = copy.deepcopy(working)
    impatient["prefill"]["options"] = {"disaggregation-timeout": 1e-6}
    with service.traffic() as answers:
        namespace.apply(service.resource() | {"spec": impatient})
        assert "decode rank 0 got no KV from prefill rank 0: " in namespace.wait_for_stall("tiny", "KvTransferFailed")
    assert all(answer["cached_tokens_details"]["peer"] for answer in answers), "some went to the new prefill"
    namespace.apply(service.resource() | {"spec": working})
    assert uids(namespace.wait_for_workers("tiny", 2)) == uids(pods)


def test_the_status_says_how_kv_moves(namespace):
    transports = wait_for("a report", lambda: namespace.get("ssvc", "tiny")["status"].get("transports"))
    assert transports == [{"name": "tcp", "reason": "the receiver has no other transport"}]


def test_with_no_spare_gpu_both_roles_roll_in_turn_with_no_failed_request_and_no_lost_session(namespace, service):
    def post(path, **body):
        return httpx.post(service.url + path, json=body, timeout=60).raise_for_status().json()

    def turn(after):
        sampling, session = {"max_new_tokens": 2, "ignore_eos": True}, {"id": session_id, "rid": after}
        return post("/generate", input_ids=[5, 6, 7], sampling_params=sampling, session_params=session)["meta_info"]

    pods, session_id = namespace.pods("tiny"), post("/open_session", capacity_of_str_len=0)
    first = turn(None)
    service.provide_gpus(2)
    with service.traffic():
        namespace.apply(service.resource(runtime={"options": {"max-running-requests": 64}}))
        namespace.wait_for_workers("tiny", 2, other_than=uids(pods))
    assert turn(first["id"])["prompt_tokens"] == 3 + 2 + 3


def test_a_report_has_the_logs_and_none_of_the_services_keys(namespace, tmp_path):
    assert splitserve("status", "tiny", "-n", namespace.name).returncode == 0
    result = splitserve("report", "tiny", "-n", namespace.name, "-o", str(tmp_path / "report.tar.gz"))
    assert result.returncode == 0, result.stderr
    with tarfile.open(tmp_path / "report.tar.gz") as archive:
        files = {member.name: archive.extractfile(member).read().decode() for member in archive}
    for pod in namespace.pods("tiny"):
        assert "ready to roll" in files[f"tiny/logs/{pod['metadata']['name']}.log"]
    assert "Could not read" not in files["tiny/notes.txt"].replace("Could not read logs/", "")
    for value in namespace.get("secret", "tiny-cluster")["data"].values():
        assert not any(form in text for form in (value, base64.b64decode(value).decode()) for text in files.values())


def test_what_someone_changes_or_deletes_is_put_back(namespace):
    namespace.kubectl("delete", "role", "tiny-router")
    namespace.kubectl("patch", "configmap", "tiny", "-p", '{"data": {"service.json": "{}"}}')
    wait_for("the Role", lambda: namespace.list("roles"))
    wait_for("the ConfigMap", lambda: "tiny" in namespace.get("configmap", "tiny")["data"]["service.json"])
