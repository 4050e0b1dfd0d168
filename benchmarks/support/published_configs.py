"""The sizes in some published models' config.json, for costs that need no download."""


def _dense(model_type, *, layers, hidden, mlp, heads, kv_heads, head_dim, vocab, tied):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
    }


_LLAMA = {"model_type": "llama", "kv_heads": 8, "vocab": 128256}
_QWEN = {"model_type": "qwen3", "kv_heads": 8, "vocab": 151936, "head_dim": 128}

CONFIGS: dict[str, dict] = {
    "llama-3.3-70b": _dense(
        **_LLAMA, layers=80, hidden=8192, mlp=28672, heads=64, head_dim=128, tied=False
    ),
    "llama-3.2-1b": _dense(
        **_LLAMA, layers=16, hidden=2048, mlp=8192, heads=32, head_dim=64, tied=True
    ),
    "mistral-small-24b": _dense(
        model_type="mistral",
        layers=40,
        hidden=5120,
        mlp=32768,
        heads=32,
        kv_heads=8,
        head_dim=128,
        vocab=131072,
        tied=False,
    ),
    "qwen3-32b": _dense(**_QWEN, layers=64, hidden=5120, mlp=25600, heads=64, tied=False),
    "qwen3-0.6b": _dense(**_QWEN, layers=28, hidden=1024, mlp=3072, heads=16, tied=True),
}
