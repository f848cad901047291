"""The inference-service chart: a lone decode worker, from a host path, behind an API key."""

import openai
import pytest

from kube import NODE_FOLDER, wait_for

POD_SECURITY = "privileged"  # no lower level admits a host path
MODEL_NAME = "tiny $(HOME) ü"


def test_a_release_serves_only_those_with_its_key_and_uninstalls_cleanly(namespace, weights):
    namespace.kubectl("create", "secret", "generic", "keys", "--from-literal=api-key=open-sesame")
    values = [f"model.uri=file://{NODE_FOLDER}/tiny", f"model.name={MODEL_NAME}", "prefill=null"]
    values.append("router.apiKeySecretRef.name=keys")
    namespace.helm("install", "solo", "charts/inference-service", *(f"--set={value}" for value in values))
    namespace.wait_for_workers("solo", 1)

    with namespace.connect("solo") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="open-sesame")
        assert [model.id for model in client.models.list()] == [MODEL_NAME]
        answer = client.completions.create(model=MODEL_NAME, prompt="ba", max_tokens=4, extra_body={"ignore_eos": True})
        assert answer.usage.completion_tokens == 4
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()

    namespace.helm("uninstall", "solo")
    wait_for("its pods to go", lambda: not namespace.list("pods", "splitserve.dev/service=solo"))
