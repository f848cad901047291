"""A new revision's trial: the probe that moves KV, and the canary's steps."""

import math

import pytest

from service_resources import service_resource
from simulated_cluster import (
    BROKEN_IMAGE,
    CUT_OFF_IMAGE,
    FAULTY_IMAGE,
    POOLING_IMAGE,
    SLOW_IMAGE,
    SimulatedCluster,
    image_of,
    is_ready,
    revision_of,
    role_of,
)
from splitserve.protocol.report import Durations, Score
from splitserve_operator.manifests import timestamp
from splitserve_operator.planning.verdict import Side, fault_of
from splitserve_operator.resource.rules import RolloutSpec
from splitserve_operator.settings import Settings

STEPS = [{"traffic": 10, "hold": "1m"}, {"traffic": 50, "hold": "1m"}]


def resource(image="first", sizes=(1, 4), steps=STEPS, options=None, **sections):
    prefill, decode = ({"replicas": size} for size in sizes)
    runtime = {"image": image, "options": options or {}}
    return service_resource(runtime=runtime, prefill=prefill, decode=decode, rollout={"steps": steps}, **sections)


def images(pods):
    return sorted(map(image_of, pods))


def run_until(cluster, condition):
    for _ in range(200):
        if condition():
            return
        cluster.run(5)
    raise AssertionError(cluster.condition("Ready"))


def run_to_step(cluster, step):
    def canary():
        return cluster.resource["status"].get("canary", {})

    run_until(cluster, lambda: canary().get("step") == step and "since" in canary())


def test_each_step_gets_its_share_with_the_pods_for_it_and_the_old_revision_keeps_pods_for_the_rest():
    cluster = SimulatedCluster(resource()).run_until_ready()
    cluster.edit(resource("second"))
    seen = []
    for step in (0, 1):
        run_to_step(cluster, step)
        seen.append(
            (cluster.state.trial.percent, images(cluster.pods("decode")), cluster.condition("Reconciling")["reason"])
        )
        began_at = cluster.now
    assert seen == [(10, ["first"] * 4 + ["second"], "Canary"), (50, ["first"] * 2 + ["second"] * 2, "Canary")]
    shares = [(each["phase"], each["trafficPercent"]) for each in cluster.resource["status"]["revisions"]]
    assert sorted(shares) == [("Accepted", 50)] * 2 + [("Canary", 50)] * 2
    run_until(cluster, lambda: not cluster.state.trial.canary)
    assert (cluster.now - began_at).total_seconds() == 60
    assert images(cluster.run_until_ready().serving_pods()) == ["second"] * 5
    assert "canary" not in cluster.resource["status"]


@pytest.mark.parametrize(
    ("image", "words"), [(FAULTY_IMAGE, "10 had to be resumed"), (SLOW_IMAGE, "3.0 times as long")]
)
@pytest.mark.parametrize("sizes", [(1, 1), (1, 3), (3, 1)])
@pytest.mark.parametrize("num_spare", [0, 2])
def test_a_failed_canary_gives_back_its_traffic_and_its_gpus_and_a_revert_restarts_nothing(
    image, words, sizes, num_spare
):
    cluster = SimulatedCluster(resource(sizes=sizes), num_gpus=sum(sizes) + num_spare).run_until_ready()
    cluster.edit(resource(image, sizes, options={"page-size": 32}))
    run_until(cluster, lambda: cluster.condition("Stalled"))
    assert (cluster.condition("Stalled")["reason"], cluster.state.trial.percent) == ("CanaryFailed", 0)
    assert words in cluster.condition("Stalled")["message"]
    assert set(images(cluster.serving_pods())) == {"first"}
    names = cluster.run(200).names()
    assert images(filter(is_ready, cluster.pods())) == images(cluster.pods()) == ["first"] * sum(sizes)
    assert cluster.condition("Stalled")["reason"] == "CanaryFailed"
    cluster.edit(resource(sizes=sizes))
    assert cluster.run_until_ready().names() == names


@pytest.mark.parametrize("steps", [[], STEPS])
@pytest.mark.parametrize("sizes", [(1, 1), (1, 3), (3, 1)])
@pytest.mark.parametrize("num_spare", [0, 1, 2])
def test_a_new_kv_layout_rolls_out_while_a_trusted_worker_always_serves(steps, sizes, num_spare):
    def check(_):
        trial = cluster.state.trial
        assert any(
            each["metadata"]["labels"]["splitserve.dev/revision"] not in trial.untested
            for each in cluster.serving_pods()
        )
        assert not cluster.condition("Stalled")

    cluster = SimulatedCluster(resource(sizes=sizes, steps=steps), num_gpus=sum(sizes) + num_spare).run_until_ready()
    cluster.after_each_action = check
    cluster.edit(resource("second", sizes, steps, {"page-size": 32}))
    assert images(cluster.run_until_ready().pods()) == ["second"] * sum(sizes)


def test_a_canary_that_restarts_fails():
    cluster = SimulatedCluster(resource()).run_until_ready()
    cluster.edit(resource("second"))
    run_to_step(cluster, 0)
    pod = next(pod for pod in cluster.pods("decode") if image_of(pod) == "second")
    ended = {"terminated": {"exitCode": 1, "finishedAt": timestamp(cluster.now)}}
    pod["status"]["containerStatuses"] = [{"name": "splitserve", "state": {"running": {}}, "lastState": ended}]
    assert f"{pod['metadata']['name']} has restarted" in cluster.run(0).condition("Stalled")["message"]


@pytest.mark.parametrize("hindrance", ["paused", "silent routers", "invalid"])
def test_a_canary_is_not_promoted_by_a_pause_by_silence_or_by_an_invalid_edit(hindrance):
    cluster = SimulatedCluster(resource()).run_until_ready()
    cluster.edit(resource("second"))
    run_to_step(cluster, 0)
    if hindrance == "silent routers":
        cluster.router_failure = "it does not answer"
    else:
        cluster.edit(
            resource(
                "second", steps=[], paused=hindrance == "paused", options={"typo": 1} if hindrance == "invalid" else {}
            )
        )
    cluster.run(30 if hindrance == "invalid" else 300)
    assert (cluster.state.trial.percent, images(cluster.pods("decode")).count("first")) == (10, 4)
    reason = {"paused": "Paused", "silent routers": "RouterUnreachable", "invalid": "InvalidSpec"}[hindrance]
    assert cluster.condition("Ready")["reason"] == reason


def test_without_its_steps_a_canary_that_has_failed_rolls_out():
    cluster = SimulatedCluster(resource()).run_until_ready()
    cluster.edit(resource(SLOW_IMAGE))
    run_until(cluster, lambda: cluster.condition("Stalled"))
    cluster.edit(resource(SLOW_IMAGE, steps=[]))
    assert images(cluster.run_until_ready().pods()) == [SLOW_IMAGE] * 5


def test_a_revision_that_moves_no_kv_gets_no_traffic_and_lost_pods_return_on_the_old_one():
    cluster = SimulatedCluster(resource(steps=[])).run_until_ready()
    cluster.after_each_action = lambda _: seen.update(images(cluster.serving_pods()))
    seen = set()
    cluster.edit(resource(CUT_OFF_IMAGE, steps=[]))
    cluster.run(100).evict(
        max(cluster.pods("decode"), key=lambda pod: pod["metadata"]["labels"]["splitserve.dev/slot"])
    )
    assert images(cluster.run(100).serving_pods()) == ["first"] * 5
    assert seen == {"first"}
    assert cluster.condition("Stalled")["reason"] == "KvTransferFailed"


def test_a_model_that_hands_nothing_off_rolls_out_on_its_own_answers():
    cluster = SimulatedCluster(resource(steps=[])).run_until_ready()
    cluster.edit(resource(POOLING_IMAGE, steps=[]))
    assert images(cluster.run_until_ready().pods()) == [POOLING_IMAGE] * 5


def test_a_role_that_no_longer_fits_the_other_stalls_until_that_is_edited_too():
    cluster, layout = SimulatedCluster(service_resource()).run_until_ready(), {"options": {"page-size": 32}}
    cluster.edit(service_resource(prefill=layout))
    assert "no decode worker can exchange KV with prefill" in cluster.run(100).condition("Stalled")["message"]
    cluster.edit(service_resource(prefill=layout, decode=layout))
    assert sorted(map(role_of, cluster.run_until_ready().pods())) == ["decode", "prefill"]


@pytest.mark.parametrize("is_required", [False, True])
def test_tcp_stalls_a_service_that_requires_rdma(is_required):
    network = {"rdma": {"resource": "rdma/ib", "required": is_required}}
    cluster = SimulatedCluster(service_resource(network=network), settings=Settings(allowed=("rdma",))).run(100)
    assert (
        ("moves by TCP" in cluster.condition("Ready")["message"]) == is_required == bool(cluster.condition("Stalled"))
    )


def test_the_routers_keep_their_image_and_the_models_name_until_the_workers_are_accepted():
    def routers():
        return image_of(cluster.of_kind("Deployment")[0]["spec"]["template"]), cluster.state.served_model_name

    cluster = SimulatedCluster(resource(model={"uri": "hf://acme/old"})).run_until_ready()
    cluster.edit(resource(FAULTY_IMAGE, model={"uri": "hf://acme/new"}))
    run_until(cluster, lambda: cluster.condition("Stalled"))
    assert routers() == ("first", "acme/old")
    cluster.edit(resource("second", model={"uri": "hf://acme/new"}))
    cluster.run_until_ready()
    assert routers() == ("second", "acme/new")


@pytest.mark.parametrize("edit", ["another image", "revert", "prefill alone"])
def test_an_edit_late_in_a_canary_leaves_the_traffic_as_many_workers_as_before(edit):
    def check(_):
        serving, trial = [pod for pod in cluster.serving_pods() if role_of(pod) == "decode"], cluster.state.trial
        num_trusted = sum(revision_of(pod) not in trial.canary for pod in serving)
        assert len(serving) >= 10
        assert 100 - trial.percent <= 10 * (num_trusted + 1)

    steps = [{"traffic": 10, "hold": "10s"}, {"traffic": 80, "hold": "5m"}]
    cluster = SimulatedCluster(resource(sizes=(2, 10), steps=steps)).run_until_ready()
    cluster.edit(resource("second", (2, 10), steps))
    run_to_step(cluster, 1)
    image = {"another image": "third", "revert": "first", "prefill alone": "second"}[edit]
    edited = resource(image, (2, 10), steps)
    if edit == "prefill alone":
        edited["spec"]["prefill"]["options"] = {"chunked-prefill-size": 64}
    cluster.edit(edited)
    cluster.step(cluster.now)  # in which only the PodSets change
    cluster.after_each_action = check
    assert images(cluster.run(5).run_until_ready().pods()) == [image] * 12


def test_a_canary_is_judged_while_it_still_lacks_the_pods_for_its_share():
    steps = [{"traffic": 50, "hold": "1m"}]
    cluster = SimulatedCluster(resource(steps=steps), load_s=600).run(700)
    cluster.edit(resource(FAULTY_IMAGE, steps=steps))
    assert cluster.run(700).condition("Stalled")["reason"] == "CanaryFailed"


def test_a_revision_that_never_had_the_gpus_for_all_its_slots_is_still_what_a_canary_falls_back_to():
    cluster = SimulatedCluster(resource(sizes=(1, 2)), num_gpus=2).run(200)
    cluster.edit(resource(FAULTY_IMAGE, (1, 2)))
    cluster.run(0).num_gpus = 10
    assert cluster.run(400).condition("Stalled")["reason"] == "CanaryFailed"
    assert images(cluster.pods()) == ["first"] * 3


def test_with_no_spare_gpu_a_failed_probe_costs_no_second_worker():
    cluster = SimulatedCluster(resource(sizes=(2, 2), steps=[]), num_gpus=4).run_until_ready()
    cluster.edit(resource(CUT_OFF_IMAGE, (2, 2), steps=[]))
    assert images(cluster.run(600).serving_pods()) == ["first"] * 3


def test_a_lone_worker_gets_its_gpu_back_from_a_successor_that_does_not_start():
    def lone(image, **rollout):
        return service_resource(prefill=None, runtime={"image": image}, rollout=rollout)

    cluster = SimulatedCluster(lone("first"), num_gpus=1).run_until_ready()
    cluster.edit(lone(BROKEN_IMAGE))
    names = cluster.run(200).names()
    assert (images(cluster.run(200).serving_pods()), cluster.names()) == (["first"], names)
    stalled = cluster.condition("Stalled")
    assert (stalled["reason"], "cannot pull broken" in stalled["message"]) == ("RolledBack", True)
    cluster.edit(lone(BROKEN_IMAGE, maxSurge=2))
    assert BROKEN_IMAGE in images(cluster.run(0).pods())


def test_with_no_spare_gpu_an_added_toleration_rolls_out():
    cluster = SimulatedCluster(service_resource(), num_gpus=2).run_until_ready()
    cluster.edit(service_resource(decode={"pod": {"tolerations": [{"key": "spot", "operator": "Exists"}]}}))
    assert "spot" in str(cluster.run_until_ready().pods("decode"))


def test_a_pause_while_the_new_pods_load_leaves_the_traffic_with_the_old_ones():
    cluster = SimulatedCluster(resource(sizes=(1, 1), steps=[])).run_until_ready()
    cluster.edit(resource("second", (1, 1), steps=[]))
    cluster.run(10).edit(resource("second", (1, 1), steps=[], paused=True))
    assert images(cluster.run(200).serving_pods()) == ["first"] * 2
    cluster.edit(resource("second", (1, 1), steps=[]))
    assert images(cluster.run_until_ready().pods()) == ["second"] * 2


def side(num_requests, num_errors=0, token_s=0.01, **counts):
    durations = Durations(count=num_requests, log_sum=num_requests * math.log(token_s))
    return Side([Score(num_requests=num_requests, num_errors=num_errors, next_token=durations, **counts)], [])


@pytest.mark.parametrize(
    ("canary", "others", "is_step_over", "fails"),
    [
        (side(1000, 10), side(1000), True, False),
        (side(1000, 11), side(1000), True, True),
        (side(1000, 300), side(1000, 300), True, False),
        (side(10, 2), side(100), False, False),
        (side(10, 3), side(100), False, True),
        (side(100, token_s=0.021), side(100), True, True),
        (side(100, token_s=0.019), side(100), True, False),
        (side(19, token_s=1), side(100), True, False),
        (side(0), side(0), True, False),
        (side(10, num_unanswered=10), side(90, num_unanswered=4), False, True),
        (side(100, num_unanswered=10), side(900, num_unanswered=45), True, False),
        (side(10_000, num_unanswered=1000), side(90_000, num_unanswered=4500), True, True),
    ],
)
def test_a_canary_is_judged_by_the_difference_and_only_on_enough_evidence(canary, others, is_step_over, fails):
    assert bool(fault_of(canary, others, RolloutSpec(), "2030", is_step_over=is_step_over)) == fails
