import pytest

from splitserve.errors import OptionError
from splitserve.launch import serve
from splitserve.options import RouterOptions, ServeOptions, flatten, from_mapping, to_argv
from splitserve.options.parsing import declared_options


def parse(argv):
    return from_mapping(ServeOptions, serve.build_parser().read(argv)[1])


def test_flags_become_typed_values_and_the_rest_keep_their_defaults():
    options = parse(["--model", "m", "--mem-frac", "0.5", "--cuda-graph-bs", "1", "8", "--disable-radix-cache"])
    assert options.model.model_path == "m"
    assert (options.runner.mem_fraction_static, options.runner.cuda_graph_bs) == (0.5, (1, 8))
    assert (options.scheduler.disable_radix_cache, options.scheduler.disable_overlap_schedule) == (True, False)
    assert options.http.port == 30000


@pytest.mark.parametrize("spelling", ["page_size", "page-size", "--page-size"])
def test_a_mapping_takes_each_spelling_and_numbers_as_strings(spelling):
    assert from_mapping(ServeOptions, {"model_path": "m", spelling: "32"}).runner.page_size == 32


def test_yamls_null_is_the_choice_named_null():
    assert from_mapping(ServeOptions, {"model": "m", "disaggregation_mode": None}).handoff.role == "unified"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"page_sise": 16}, "unknown option 'page_sise'; did you mean 'page-size'"),
        ({"page_size": 24}, "--page-size: 24 is not a power of two"),
        ({"page_size": "many"}, "--page-size: 'many' is not valid"),
        ({"page_size": True}, "--page-size: True is not valid"),
        ({"port": 65536}, "--port: 65536 is not valid"),
        ({"mem_fraction_static": "nan"}, "--mem-fraction-static: 'nan' is not valid"),
        ({"drain_timeout": "inf"}, "--drain-timeout: 'inf' is not valid"),
        ({"dtype": "int3"}, "expected one of auto, bfloat16"),
        ({"chunked_prefill_size": 0}, "must be positive, or -1"),
        ({"cuda_graph_bs": [1, 0]}, "--cuda-graph-bs"),
        ({"json_model_override_args": "[1]"}, "--json-model-override-args: .* expected a JSON object"),
        ({"json_model_override_args": '{"a": NaN}'}, "--json-model-override-args: .* is not valid"),
        ({"bucket_time_to_first_token": [1, "inf"]}, "--bucket-time-to-first-token: expected 1 to 256 finite"),
        ({"prompt_tokens_buckets": [100, 200]}, "--prompt-tokens-buckets: expected `default`, `custom`"),
        ({"prompt_tokens_buckets": ["tse", 1, 1e300, 8]}, "--prompt-tokens-buckets: expected"),
    ],
)
def test_a_bad_value_is_refused_by_its_flags_name(values, message):
    with pytest.raises(OptionError, match=message):
        from_mapping(ServeOptions, {"model": "m"} | values)


def test_a_required_option_is_asked_for():
    with pytest.raises(OptionError, match="--model-path is required"):
        parse([])


def test_a_command_line_gives_back_the_options_that_it_was_made_from():
    values = {
        "model": "--port 1",
        "served-model-name": "a b=c",
        "cuda_graph_bs": [2, 4],
        "chunked_prefill_size": -1,
        "disable_cuda_graph": "true",
        "disable_radix_cache": False,
        "revision": None,
        "json-model-override-args": {"rope_scaling": {"factor": 2.0}},
        "prompt_tokens_buckets": ["custom", 10, 20],
        "api_key": "sesame",
    }
    options = from_mapping(ServeOptions, values)
    assert parse(to_argv(ServeOptions, values)) == options
    assert parse(to_argv(ServeOptions, flatten(options, with_secrets=True))) == options


def test_keys_are_never_shown():
    options = from_mapping(ServeOptions, {"model": "m", "api_key": "sesame", "admin_api_key": "sesame"})
    with pytest.raises(OptionError) as refusal:
        from_mapping(ServeOptions, {"model": "m", "api_key": ["sesame"]})
    assert "sesame" not in f"{options!r} {flatten(options)} {refusal.value}"


@pytest.mark.parametrize("root", [ServeOptions, RouterOptions])
def test_no_two_groups_share_a_name(root):
    names = [name for _, field in declared_options(root) for name in (field.name, *field.metadata["aliases"])]
    assert len(names) == len(set(names))
