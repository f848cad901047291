import pytest

from tiny_adapters import ALL_LINEAR, write_adapter

KINDS = {
    "small": {},
    "wide": {"r": 24, "lora_alpha": 12, "target_modules": ALL_LINEAR},
    "stabilised": {"r": 8, "lora_alpha": 3, "use_rslora": True, "target_modules": ["k_proj", "up_proj"]},
    "uneven": {
        "target_modules": ["q_proj", "o_proj", "down_proj"],
        "layers_to_transform": [1],
        "rank_pattern": {"o_proj": 17},
        "alpha_pattern": {r"layers\.1\.mlp\.down_proj": 3, "o_proj": 20},
    },
}


@pytest.fixture(scope="session")
def adapters(tiny_model, tmp_path_factory):
    """Folders by name, with different ranks, scales and targets."""
    return {
        name: write_adapter(tiny_model, tmp_path_factory.mktemp(name), seed, **settings)
        for seed, (name, settings) in enumerate(KINDS.items())
    }
