"""GGUF files, as llama.cpp writes them: settings, tokenizer and weights in one."""
