"""GGUF files on a hub and in a bucket."""

import hashlib

from gguf_files import write_gguf


def test_only_the_named_file_is_fetched(origin, tiny_model, tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    write_gguf(tiny_model, tmp_path / "small.gguf")
    content = (tmp_path / "small.gguf").read_bytes()
    (folder / "small.gguf").write_bytes(content)
    (folder / "large.gguf").write_bytes(bytes(5_000_000))
    origin.publish(folder)
    assert "add one of these to the path: large.gguf, small.gguf" in origin.refusal()
    digests = origin.fetch(name=f"{origin.name}/small.gguf")
    assert digests["small.gguf"] == hashlib.sha256(content).hexdigest()
    assert {"config.json", "tokenizer.json", "chat_template.jinja"} < digests.keys()
    assert origin.cached_bytes() < 5_000_000
