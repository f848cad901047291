import pytest

from service_resources import service_resource
from simulated_cluster import SimulatedCluster
from splitserve.errors import OptionError
from splitserve.launch import router, serve
from splitserve.options import RouterOptions, ServeOptions, from_mapping, to_argv
from splitserve.options.parsing import foreign_flags, warnings_for
from splitserve.options.sglang import ABBREVIATIONS, FOREIGN_FLAGS, IMPLEMENTED, SGLANG_NAMES
from splitserve_operator.resource.errors import InvalidResource
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings

PARSER = serve.build_parser()
DEFAULTS = from_mapping(ServeOptions, {"model": "m"})


def read(line):
    _, values = PARSER.read(["--model", "m", *line.split()])
    return from_mapping(ServeOptions, values), list(warnings_for(ServeOptions, values))


def test_every_flag_of_sglangs_is_either_an_option_or_in_the_tables():
    assert {f"--{name}" for name in SGLANG_NAMES} <= PARSER._option_string_actions.keys()
    assert foreign_flags(ServeOptions) == list(FOREIGN_FLAGS.values()), "move a flag that has an option to IMPLEMENTED"
    assert len(SGLANG_NAMES) == len(FOREIGN_FLAGS) + len(IMPLEMENTED.split())
    assert set(ABBREVIATIONS.values()) <= SGLANG_NAMES


def test_what_is_always_on_and_what_asks_for_nothing_pass_in_silence():
    line = "--enable-metrics --enable-cache-report --tp 1 --dp-size=1 --nnodes 1 --node-rank 0 --kv-cache-dtype auto"
    assert read(f"{line} --speculative-accept-threshold-acc 1.0 --offload-group-size -1") == (DEFAULTS, [])


@pytest.mark.parametrize("flag", ["--attention-backend", "--prefill-attention-backend", "--decode-attention-backend"])
@pytest.mark.parametrize("backend", ["flashmla", "cutlass_mla"])
def test_sglangs_latent_backends_select_ours_with_a_warning(flag, backend):
    assert read(f"{flag} {backend}") == (DEFAULTS, [f"{flag}: there is no {backend} here, so the default is used"])


def test_tuning_changes_no_option_and_is_warned_about():
    options, warnings = read("--trust-remote-code --numa-node 0 1 --max-prefill-tokens 99 --attention-backend fa4")
    assert options == DEFAULTS
    flags = ["--trust-remote-code", "--numa-node", "--max-prefill-tokens", "--attention-backend:"]
    assert [warning.split()[0] for warning in warnings] == flags


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dcp-size 2", "--dcp-size: not supported .* or set it to 1"),
        ("--moe-dp-size 10", "--moe-dp-size: not supported"),
        ("--quant bitsandbytes", "--quantization: 'bitsandbytes' is not valid"),
        ("--torchao-config int8dq", "--torchao-config: 'int8dq' is not supported; these are: int8wo"),
        ("--torchao-config int8wo --quantization fp8", "cannot go with --quantization"),
        ("--kv-cache-dtype fp4_e2m1", "--kv-cache-dtype: 'fp4_e2m1' is not valid"),
        ("--speculative-accept-threshold-single 0.9", "--speculative-accept-threshold-single: not supported"),
        ("--encoder-urls a b", r"--encoder-urls: not supported \(encoders on workers of their own\)"),
        ("--load-format npcache", "--load-format: 'npcache' is not valid"),
        ("--attention-backend dual_chunk_flash_attn", "--attention-backend: .* is not valid"),
        ("--disable-r --disable-c", "--disable-c is ambiguous: --disable-chunked-prefix-cache, --disable-cuda-graph"),
        ("--page-sise 2", "did you mean 'page-size'"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(line, message):
    with pytest.raises(OptionError, match=message):
        read(line)


@pytest.mark.parametrize("line", ["--ssl-keyfile-password sesame", "--api-kee sesame", "--api-kee=sesame"])
def test_a_refusal_repeats_no_secret(line):
    with pytest.raises(OptionError) as refusal:
        read(line)
    assert "sesame" not in str(refusal.value)


def test_prefixes_are_sglangs_so_a_flag_of_our_own_takes_none_away():
    # --disaggregation-timeout and --api-key-file are ours alone.
    options, warnings = read("--disaggregation-t nixl --api sesame --mem-frac=.85 --chunked 64 --log-level WARNING")
    assert (options.handoff.disaggregation_transfer_backend, warnings) == ("nixl", [])
    assert (options.http.api_key, options.runner.mem_fraction_static) == ("sesame", 0.85)
    assert (options.scheduler.chunked_prefill_size, options.log.log_level) == (64, "warning")
    with pytest.raises(OptionError, match="did you mean 'drain-timeout'"):
        read("--drain-time 5")


def test_a_command_line_carries_foreign_flags_as_they_were_given():
    values = {"enable_metrics": "true", "enable_lora": False, "numa_node": [0, 1], "attention_backend": "flashinfer"}
    assert to_argv(ServeOptions, values) == [
        "--enable-metrics",
        "--numa-node",
        "0",
        "1",
        "--attention-backend=flashinfer",
    ]
    with pytest.raises(OptionError, match="may not begin with a dash"):
        to_argv(ServeOptions, {"numa_node": ["0", "--port=1"]})


def test_a_resource_takes_the_same_flags_and_gives_the_router_its_own():
    options = {"dcp-size": 1, "trust-remote-code": True, "log-requests": True, "bucket-e2e-request-latency": [1, 2]}
    cluster = SimulatedCluster(service_resource(runtime={"options": options}))
    cluster.run(0)
    _, values = PARSER.read(cluster.pods()[0]["spec"]["containers"][0]["args"][1:])
    assert [line.split()[0] for line in warnings_for(ServeOptions, values)] == ["--trust-remote-code"]
    (deployment,) = cluster.of_kind("Deployment")
    _, values = router.build_parser().read(deployment["spec"]["template"]["spec"]["containers"][0]["args"][1:])
    routing = from_mapping(RouterOptions, values)
    assert (routing.request_log.log_requests, routing.metrics.bucket_e2e_request_latency) == (True, (1, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dcp-size": 2}, "options.dcp-size: --dcp-size: not supported"),
        ({"config": "/etc/a.yaml"}, "unknown option 'config'"),
        ({"log-requests": True}, "use spec.runtime.options"),
    ],
)
def test_a_resource_is_refused_likewise(options, message):
    with pytest.raises(InvalidResource, match=message):
        checked_spec(service_resource(decode={"options": options}), Settings())
