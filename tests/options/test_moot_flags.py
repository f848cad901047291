"""A flag that does nothing says so once, whether another flag, the model or the device is the reason."""

import pytest

from service_resources import service_resource
from simulated_cluster import SimulatedCluster
from splitserve.engine.assembly import warn_about_model
from splitserve.launch import router, serve
from splitserve.launch.offline_options import read_engine_options
from splitserve.options import RouterOptions, ServeOptions, from_mapping
from splitserve.options.moot import ModelTraits, device_warnings, model_warnings
from splitserve.options.parsing import warnings_for
from splitserve.runner.startup import start_runner
from splitserve_operator.local import launcher
from splitserve_operator.local.machine import Machine
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings
from tiny_families import write_family
from tiny_poolers import write_pooler

PARSER = serve.build_parser()
MEDIA = """--allowed-media-hosts a --allowed-local-media-path b --max-image-bytes 9 --max-image-pixels 9
    --image-fetch-timeout 9 --mm-process-config {"image":{"size":9}} --limit-mm-data-per-request {"image":1}"""
SLIDING = "--swa-full-tokens-ratio 0.5"
ANSWERS = "--stream-interval 2 --random-seed 0 --tool-call-parser llama3 --grammar-compile-timeout 1"
ABLE = ModelTraits(generates=True, takes_images=True, keeps_kv=True, is_hybrid=True)


def values_of(line, model="m"):
    return PARSER.read(["--model", str(model), *line.split()])[1]


def flags_in(line):
    return sorted(word for word in line.split() if word.startswith("--"))


def named_by(warnings):
    return sorted(warning.partition(" has no effect: ")[0] for warning in warnings)


@pytest.mark.parametrize(
    ("flags", "in_vain", "of_use"),
    [
        ("--allow-longer-context", "", "--context-length 9"),
        ("--cuda-graph-bs 1 2 --cuda-graph-max-bs 2", "--disable-cuda-graph", ""),
        (SLIDING, "--disable-hybrid-swa-memory", ""),
        ("--attention-backend cudnn", "--prefill-att triton --decode-att triton", "--decode-att triton"),
        ("--enable-dp-attention --load-balance-method round_robin", "--tp 2", "--tp 2 --dp 2"),
        ("--pp-layer-partition 2", "", None),
        ("--dist-init-addr 127.0.0.1:1", "--tp 2", "--tp 2 --nnodes 2"),
        ("--dist-timeout 9 --gpu-id-step 0", "", "--tp 2"),
        ("--gpu-id-step 2", "--tp 2 --nnodes 2 --dist-init-addr 127.0.0.1:1", "--tp 2"),
        ("--schedule-policy lpm", "--disable-radix-cache", ""),
        ("--constrained-json-disable-any-whitespace --grammar-compile-timeout 1", "--grammar-backend none", ""),
        ("--constrained-json-whitespace-pattern x", "--grammar-backend none --skip-tokenizer-init", ""),
        ("--max-loras-per-batch 2 --max-loaded-loras 2", "", "--enable-lora"),
        ("--max-lora-rank 8 --lora-target-modules all", "", "--lora-paths a"),
        ("--disaggregation-bootstrap-port 9", "", "--disaggregation-mode decode"),
        ("--hicache-ratio 3", "--enable-hierarchical-cache --hicache-size 1", "--enable-hierarchical-cache"),
        ("--allow-unauthenticated-peers", "--host 0.0.0.0 --cluster-secret-file a", "--host 0.0.0.0"),
        ("--allow-unauthenticated-peers", "", "--tp 2 --nnodes 2 --dist-init-addr a:1"),
        ("--chat-template a --tool-call-parser llama3 --reasoning-parser qwen3", "--skip-tokenizer-init", ""),
        ("--grammar-backend xgrammar", "--skip-tokenizer-init", ""),
        ('--mm-process-config {"video":{"fps":1}} --limit-mm-data-per-request {"audio":1}', "", None),
        ("--log-requests-level 0 --dump-requests-threshold 9", "", "--log-requests --dump-requests-folder a"),
    ],
)
def test_a_flag_that_depends_on_another_is_named_once_unless_it_is_of_use(flags, in_vain, of_use):
    assert named_by(warnings_for(ServeOptions, values_of(f"{flags} {in_vain}"))) == flags_in(flags)
    if of_use is not None:
        assert list(warnings_for(ServeOptions, values_of(f"{flags} {of_use}"))) == []


def test_the_offline_engine_warns_too():
    with pytest.warns(UserWarning, match="--max-loras-per-batch has no effect: it needs --enable-lora"):
        read_engine_options(None, {"model": "m", "max_loras_per_batch": 2})


def test_a_router_warns_before_it_listens(monkeypatch, caplog):
    class ListenedError(Exception):
        pass

    def listen(options):
        raise ListenedError

    monkeypatch.setattr(router, "configure_logging", lambda options: None)
    monkeypatch.setattr(router.Listener, "open", listen)
    with pytest.raises(ListenedError):
        router._route(["--worker-urls", "http://127.0.0.1:1", "--log-requests-level", "0"])
    assert named_by(caplog.messages) == ["--log-requests-level"]


@pytest.mark.parametrize(
    ("write", "in_vain", "of_use"),
    [
        (lambda folder: write_family(folder, "mistral"), f"{SLIDING} {MEDIA}", f"{ANSWERS} --max-total-tokens 64"),
        (lambda folder: write_family(folder, "qwen2 with windows"), "--cuda-graph-bs 1 --base-gpu-id 1", SLIDING),
        (lambda folder: write_pooler(folder, "BertModel"), f"{SLIDING} {ANSWERS} --max-total-tokens 64", ""),
    ],
    ids=["all layers slide", "hybrid", "encoder"],
)
def test_a_start_names_the_flags_that_its_model_and_device_have_no_use_for(write, in_vain, of_use, tmp_path, caplog):
    line = f"{in_vain} {of_use} --device cpu --max-running-requests 2"
    write(tmp_path)
    options = from_mapping(ServeOptions, values_of(line, tmp_path))
    warn_about_model(options, start_runner(options.model, options.runner, options.scheduler))
    assert named_by(message for message in caplog.messages if "no effect" in message) == flags_in(in_vain)


def test_a_model_adds_no_warning_for_what_it_uses_or_what_has_one_already():
    assert model_warnings(from_mapping(ServeOptions, values_of(f"{MEDIA} {SLIDING} {ANSWERS}")), ABLE) == []
    options = from_mapping(ServeOptions, values_of(f"{SLIDING} --disable-hybrid-swa-memory"))
    assert named_by(model_warnings(options, ABLE._replace(is_hybrid=False))) == ["--disable-hybrid-swa-memory"]


@pytest.mark.parametrize("machine", [Machine(2, num_gpus=0), Machine(2, num_gpus=1), Machine(2, num_gpus=8)])
def test_what_the_operator_and_up_pass_by_themselves_gets_no_warning(machine, tmp_path, monkeypatch):
    shape = {"tensor": 2, "data": 2, "attention": "data"}
    resource = service_resource(prefill={"replicas": 2}, decode={"parallelism": shape, "gpusPerPod": 1})
    cluster = SimulatedCluster(resource)
    cluster.run(0)
    monkeypatch.setattr(launcher, "Process", lambda label, argv, *_: argv)
    up = launcher.Launcher(cluster, checked_spec(resource, Settings()), machine, tmp_path)
    pods, unable = cluster.pods(), ModelTraits(False, False, False, False)
    assert len(pods) == 4
    for argv in [*(pod["spec"]["containers"][0]["args"] for pod in pods), *map(up.start_worker, pods)]:
        values = PARSER.read(argv[1:])[1]
        options = from_mapping(ServeOptions, values)
        device = "cuda" if machine.num_gpus and options.runner.device != "cpu" else "cpu"
        assert list(warnings_for(ServeOptions, values)) == []
        assert model_warnings(options, unable) + device_warnings(options.runner, options.parallel, device, []) == []
    (deployment,) = cluster.of_kind("Deployment")
    for argv in (deployment["spec"]["template"]["spec"]["containers"][0]["args"], up.start_router(1)):
        assert list(warnings_for(RouterOptions, router.build_parser().read(argv[1:])[1])) == []
