"""The inference-service chart: a lone decode worker, from a host path, behind TLS and an API key."""

import ssl

import httpx
import openai
import pytest
import trustme

from kube import NODE_FOLDER, run, wait_for

POD_SECURITY = "privileged"  # no lower level admits a host path
MODEL_NAME = "tiny $(HOME) ü"


def set_credentials(namespace, key):
    """Gives a context that trusts only the new certificate."""
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    issued = authority.issue_cert("127.0.0.1")
    data = {
        "api-key": key,
        "tls.crt": issued.cert_chain_pems[0].bytes().decode(),
        "tls.key": issued.private_key_pem.bytes().decode(),
    }
    namespace.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": data})
    return context


def is_admitted(url, context, key):
    try:
        return httpx.get(
            f"{url}/v1/models", headers={"authorization": f"Bearer {key}"}, verify=context, timeout=60
        ).is_success
    except httpx.ConnectError:
        return False


def test_helm_names_a_misspelt_value():
    result = run(
        "helm", "template", "charts/inference-service", "--set=model.uri=hf://a/b,decode.replica=1", check=False
    )
    assert (result.returncode, "replica" in result.stderr) == (1, True)


def test_a_release_serves_only_those_with_its_key_rotates_both_secrets_and_uninstalls_cleanly(namespace):
    context = set_credentials(namespace, "open-sesame")
    values = [f"model.uri=file://{NODE_FOLDER}/tiny", f"model.name={MODEL_NAME}", "prefill=null"]
    values += ["router.apiKeySecretRef.name=keys", "router.tlsSecretRef.name=keys"]
    namespace.helm("install", "solo", "charts/inference-service", *(f"--set={value}" for value in values))
    namespace.wait_for_workers("solo", 1)

    with namespace.connect("solo") as url:
        client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="open-sesame", http_client=openai.DefaultHttpxClient(verify=context)
        )
        assert [model.id for model in client.models.list()] == [MODEL_NAME]
        answer = client.completions.create(model=MODEL_NAME, prompt="ba", max_tokens=4, extra_body={"ignore_eos": True})
        assert answer.usage.completion_tokens == 4
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()

    (router,), context = namespace.pods("solo", "router"), set_credentials(namespace, "another")
    with namespace.connect("solo") as url:
        wait_for("the new key and certificate", lambda: is_admitted(url, context, "another"))
        assert not is_admitted(url, context, "open-sesame")
    assert [pod["status"]["containerStatuses"] for pod in namespace.pods("solo", "router")] == [
        router["status"]["containerStatuses"]
    ]

    namespace.helm("uninstall", "solo")
    wait_for("its pods to go", lambda: not namespace.list("pods", "splitserve.dev/service=solo"))
