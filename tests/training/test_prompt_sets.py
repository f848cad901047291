import runpy
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_acceptance_is_measured_on_fifty_prompts_that_are_never_trained_on():
    measured = set((BENCHMARKS / "acceptance_prompts.txt").read_text(encoding="utf-8").splitlines())
    assert len(measured) == 50
    assert measured.isdisjoint(runpy.run_path(str(BENCHMARKS / "training_prompts.py"))["prompts"]())
