"""Prints chat prompts to train a draft head on, as JSON lines. None is among those of acceptance.py.

python benchmarks/training_prompts.py 192 > prompts.jsonl
"""

import argparse
import itertools
import json
import random

# Each kind of request: its wordings, and what they can be about.
KINDS = [
    (
        "Explain {} in simple terms.|What should a beginner know about {}?|Why do people study {}?"
        "|Give me a short overview of {}.|What are common misconceptions about {}?|Can you teach me about {}?",
        "gravity|evolution|plate tectonics|electricity|the immune system|machine learning|supply and demand|DNA"
        "|climate change|probability|black holes|democracy|encryption|the human brain|ocean currents|chemical bonds"
        "|international trade|prime numbers|human rights|antibiotics|renewable energy|databases|music theory|ethics",
    ),
    (
        "Tell me about {}.|Why does {} matter in history?|List five facts about {}.|How did {} change the world?",
        "the French Revolution|ancient Egypt|the Silk Road|the Cold War|the Renaissance|the steam engine|the Moon "
        "landing|the Ottoman Empire|Marie Curie|Shakespeare|the telephone|the Great Depression|Gandhi|the Aztec Empire",
    ),
    (
        "How do I {}?|What is the best way to {}?|I want to {}. Any tips?|Give me a step-by-step plan to {}."
        "|What mistakes should I avoid when I try to {}?|My friend is trying to {}. What should I tell her?",
        "save money|learn Spanish|bake bread|make new friends|start a small business|train a puppy|grow tomatoes"
        "|study for an exam|manage stress|buy a used car|cook rice|lose weight|paint a room|speak in public"
        "|write a resume|plan a wedding|read more books|fix a slow computer|lead a team|make a vegetable soup",
    ),
    (
        "Write a Python function to {}.|How can I {} in JavaScript?|Show me Python code to {}, and explain it."
        "|Describe an algorithm to {}.",
        "sort a list of numbers|find the largest item in an array|read a text file|compute a factorial|merge two "
        "dictionaries|remove duplicates from a list|parse a date|search a sorted array|add up the even numbers",
    ),
    (
        "Write a short story about {}.|Write a poem about {}.|Describe {} in vivid detail."
        "|Write the opening of a novel about {}.",
        "a lost dog|a city at night|an old sailor|a dragon|the first day of school|a storm|two sisters|a secret garden"
        "|a journey to Mars|a village market|a detective|winter in the mountains",
    ),
    (
        "Write an email to {}.|Draft a short, friendly message to {}.|Help me write a formal letter to {}.",
        "invite colleagues to a workshop|thank a teacher|apply for an internship|complain about a late delivery"
        "|welcome a new employee|reschedule a meeting|announce a new product|congratulate a friend",
    ),
    (
        "What is the difference between {}?|Compare {}.|How should I choose between {}?",
        "coffee and tea|Python and Java|stocks and bonds|trains and planes|a laptop and a tablet|cats and dogs"
        "|college and trade school|yoga and swimming|novels and films|solar and wind power",
    ),
    (
        "What are the pros and cons of {}?|What do you think about {}?|Write a paragraph in favor of {}."
        "|Suggest three ways to improve {}.",
        "social media|online learning|electric cars|school uniforms|space exploration|public libraries|recycling"
        "|artificial intelligence in medicine|living in a big city|video games|customer service",
    ),
    (
        "What should I see in {}?|What is {} known for?|I am visiting {} next month. What should I know?",
        "Italy|New York|Brazil|India|London|Kenya|Australia|Mexico City",
    ),
    (
        "{} Show your steps.|Solve this problem: {}|Can you help with my homework? {}",
        "What is 36 times 12?|Find x if 5x - 4 = 21.|A box holds 8 pens. How many pens are in 7 boxes?|What is the "
        "average of 4, 9 and 14?|A circle has a radius of 3 cm. What is its area?|Tom has $50 and spends $18. How much "
        "is left?",
    ),
]


def prompts() -> list[str]:
    """Shuffled, always in the same way."""
    pairs = (pair for kind in KINDS for pair in itertools.product(*(part.split("|") for part in kind)))
    texts = [wording.format(subject) for wording, subject in pairs]
    random.Random(0).shuffle(texts)
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int, nargs="?", help=f"default: all {len(prompts())}")
    for text in prompts()[: parser.parse_args().count]:
        print(json.dumps({"messages": [{"role": "user", "content": text}]}))


if __name__ == "__main__":
    main()
