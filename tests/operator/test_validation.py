import pytest

from service_resources import AGAINST_THE_SCHEMA, service_resource
from splitserve.options import ServeOptions
from splitserve.options.parsing import declared_options
from splitserve_operator.resource.errors import InvalidResource
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings


def refusal(resource):
    with pytest.raises(InvalidResource) as caught:
        checked_spec(resource, Settings(allowed_host_paths=("/models",)))
    return str(caught.value)


@pytest.mark.parametrize(("resource", "field"), AGAINST_THE_SCHEMA.values(), ids=AGAINST_THE_SCHEMA)
def test_what_the_crd_refuses_is_refused_without_a_cluster_too(resource, field):
    assert refusal(resource).startswith(f"{field}: ")


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"decode": None, "decoder": {}}, "spec.decoder: unknown field; did you mean 'decode'?"),
        (
            {"runtime": {"imagePullSecrets": [{"nam": "a"}]}},
            "imagePullSecrets[0].nam: unknown field; did you mean 'name'?",
        ),
        (
            {"model": {"uri": "hf://a/b", "adapters": [{"name": "a", "uri": "hf://a/c", "pined": True}]}},
            "spec.model.adapters[0].pined: unknown field; did you mean 'pinned'?",
        ),
        ({"model": "hf://a/b"}, "spec.model: must be a mapping, not 'hf://a/b'"),
        ({"runtime": {"options": {"dtyp": "half"}}}, "options.dtyp: unknown option 'dtyp'; did you mean 'dtype'?"),
        ({"decode": {"options": {"dtype": "int3"}}}, "spec.decode.options.dtype: --dtype: 'int3' is not valid"),
        ({"prefill": {"options": {"page-size": 24}}}, "spec.prefill.options: --page-size: 24 is not a power of two"),
        ({"runtime": {"options": {"page-size": 8, "page_size": 16}}}, "is set twice"),
        (
            {"decode": {"parallelism": {"tensor": 6}, "gpusPerPod": 4}},
            "spec.decode.gpusPerPod: 4 must divide the ranks that parallelism makes, 6, as these do: 1, 2, 3, 6",
        ),
        (
            {"prefill": {"parallelism": {"tensor": 4, "data": 3, "attention": "data"}}},
            "spec.prefill.parallelism: with `attention: data`: data 3 must divide tensor 4, as these do: 1, 2, 4",
        ),
        ({"decode": {"options": {"enable-two-batch-overlap": True}}}, "spec.decode.options: --enable-two-batch"),
        ({"decode": {"pod": {"env": [{"value": "1"}]}}}, "spec.decode.pod.env[0].name: is required"),
        ({"decode": {"pod": {"env": [{"name": "A", "value": 1}]}}}, "env[0].value: must be a string"),
        ({"decode": {"pod": {"env": [{"name": "A", "vaule": "1"}]}}}, "env[0].vaule: unknown field; did you mean"),
        ({"decode": {"pod": {"resources": {"limits": {"memory": "4GB"}}}}}, "limits.memory: '4GB' is not a quantity"),
        ({"decode": {"pod": {"affinity": {"podAffinity": []}}}}, "affinity.podAffinity: must be a mapping, not []"),
        (
            {"decode": {"pod": {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {}}}}}},
            "podAffinity.requiredDuringSchedulingIgnoredDuringExecution: must be a list, not {}",
        ),
        ({"router": {"pod": {"volumes": [{"name": "a", "nfs": {}}]}}}, "spec.router.pod.volumes[0].nfs: must be"),
    ],
)
def test_a_refusal_says_what_to_change(sections, expected):
    assert expected in refusal(service_resource(**sections))


@pytest.mark.parametrize(
    "spelling",
    [
        *("port", "--host", "model", "model_path", "disaggregation-mode", "replica-slot", "cluster-secret-file"),
        *("tp", "tensor-parallel-size", "pp-size", "dp-size", "ep", "enable-dp-attention", "nnodes", "node-rank"),
        *("nccl-init-addr", "gpu-id-step", "base-gpu-id"),
    ],
)
def test_flags_that_the_operator_owns_are_refused_in_every_spelling(spelling):
    assert f"options.{spelling}: cannot be set here" in refusal(service_resource(decode={"options": {spelling: "1"}}))


@pytest.mark.parametrize(
    "name", [field.name for _, field in declared_options(ServeOptions) if field.metadata["secret"]]
)
def test_no_secret_can_be_written_into_a_resource_or_its_status(name):
    message = refusal(service_resource(runtime={"options": {name: "hunter2"}}))
    assert "cannot be set here" in message
    assert "hunter2" not in message


@pytest.mark.parametrize("path", ["/etc", "/models-private/a", "/models/../etc", "models/a"])
def test_a_host_path_must_be_under_an_allowed_one(path):
    volumes = [{"name": "a", "hostPath": {"path": path}}]
    assert "allowedHostPaths" in refusal(service_resource(router={"pod": {"volumes": volumes}}))
    assert refusal(service_resource(model={"uri": f"file://{path}"})).startswith("spec.model.uri: ")
