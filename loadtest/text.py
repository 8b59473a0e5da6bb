"""Made-up English for workloads: as much as needed, and new for each seed."""

from random import Random

_ADJECTIVES, _NOUNS, _VERBS, _PREPOSITIONS = map(
    str.split,
    (
        "old small quiet red clever tired distant heavy narrow bright cold patient",
        "baker river engine garden sailor letter bridge teacher lantern market orchard fox clock "
        "village doctor harbour ladder window farmer violin meadow train kettle mountain",
        "follows repairs watches carries finds paints passes remembers hides measures",
        "near behind under beside above beyond inside without",
    ),
)


def phrase(random: Random) -> str:
    return f"the {random.choice(_ADJECTIVES)} {random.choice(_NOUNS)}"


def sentences(random: Random, count: int) -> str:
    def sentence() -> str:
        words = (phrase(random), random.choice(_VERBS), phrase(random))
        return " ".join([*words, random.choice(_PREPOSITIONS), phrase(random)]).capitalize() + "."

    return " ".join(sentence() for _ in range(count))


def question(random: Random) -> tuple[str, list[str]]:
    """A context and four different answers."""
    answers = [f" the {random.choice(_ADJECTIVES)} {noun}" for noun in random.sample(_NOUNS, 4)]
    asked = f"What {random.choice(_VERBS)} {phrase(random)}?"
    return f"Question: {sentences(random, 2)} {asked}\nAnswer:", answers


def solved_examples(random: Random, count: int) -> str:
    examples = (question(random) for _ in range(count))
    return "".join(f"{context}{answers[0]}\n\n" for context, answers in examples)
