"""A real router over a scripted worker, which says exactly what a test wants it to."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import transformers

from scripted_engine import ScriptedWorker
from servers import PATIENCE_S, Server, wait_until
from splitserve.protocol.messages import Abort
from tiny_models import EOS_ID


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE_S)


def anthropic_client(server, api_key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=api_key, max_retries=0, timeout=PATIENCE_S)


class Stage:
    def __init__(self, model_path, **options):
        self.worker = ScriptedWorker(model_path, options=options)
        self.router = Server.router("--worker-urls", self.worker.url)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_path)
        self.openai, self.anthropic = openai_client(self.router), anthropic_client(self.router)
        self.request = None  # the last one that the worker got
        self._executor = ThreadPoolExecutor(1)

    @property
    def prompt(self):
        return self.tokenizer.decode(self.request.prompt_ids)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def start(self, call):
        """The future result of `call()`, and the attempt that it makes the worker get."""
        result = self._executor.submit(call)
        while True:
            wait_until(lambda: self.worker.has_messages or (result.done() and result.result()), "a request comes")
            if not isinstance(attempt := self.worker.next_message(), Abort):
                self.request = attempt.request
                return result, attempt

    def play(self, call, token_ids, per_output=1):
        """The result of `call()`, while the worker answers with `token_ids`."""
        result, attempt = self.start(call)
        last_start = (len(token_ids) - 1) // per_output * per_output
        for start in range(0, last_start, per_output):
            attempt.emit(token_ids[start : start + per_output])
            self.router.http.get("/health")  # a turn for the router, so that it rarely sees two outputs as one
        if token_ids[-1] in attempt.request.stop_token_ids:
            attempt.emit(token_ids[last_start:], "stop", matched_token_id=token_ids[-1])
        else:
            attempt.emit(token_ids[last_start:], "length")
        return result.result()

    def say(self, text, call, per_output=100):
        """`play`, for a text that the model ends by itself."""
        return self.play(call, [*self.encode(text), EOS_ID], per_output)

    def __enter__(self):
        self.router.wait_ready()
        return self

    def __exit__(self, *exception):
        log = self.router.log
        with self.worker, self.router, self.openai, self.anthropic:
            self._executor.shutdown(wait=False)
        assert "Traceback" not in log
