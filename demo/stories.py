"""Generates very short stories, each from an opening, a plot and an ending.

In a template, `(a|b)` is a choice and `{name}` is a slot. The templates are model-written.
"""

# ruff: noqa: SIM905  (lists of words read better as one string)

import re
from random import Random

CHOICE_PATTERN = re.compile(r"\(([^()]*\|[^()]*)\)")

ANIMALS = "fox rabbit bear mouse cat dog frog hen owl duck lion pig horse wolf bird dragon robot fish".split()
# A slot keeps its value through one story, so the model has to look back to stay consistent.
SLOTS = {
    "friend": "crow turtle goat badger beetle sheep squirrel toad".split(),
    "trait": "little young brave shy clever lazy merry proud hungry".split(),
    "home": ["at the edge of the forest", "by the river", "on a green hill", "near the sea", "behind the old mill"],
    "thing": ["golden key", "red hat", "silver bell", "blue ball", "basket of apples", "little boat"],
    "spot": ["under a stone", "in the tall grass", "behind the garden wall", "beside the pond", "in a hollow tree"],
}
OPENINGS = [
    "Once upon a time there was a {trait} {hero} who lived {home}.",
    "Once upon a time, a {trait} {hero} lived {home}.",
    "There was once a {trait} {hero} who had a small house {home}.",
    "Long ago, a {trait} {hero} lived all alone {home}.",
]
PLOTS = [
    [
        "(One morning|One windy day|One evening) the {hero} lost a {thing}, and (was very sad|began to cry).",
        "(The {hero} looked high and low, but it was nowhere to be seen.|All day long the {hero} searched for it.)",
        '"(Do not cry|Never mind)," said (a kind|an old) {friend}. "(I will help you|Let us look together)."',
        "(At last|Just before dark) they found the {thing} {spot}.",
    ],
    [
        "(One day|One fine morning) the {hero} (went for a walk|set out to see the world), and found a {thing} {spot}.",
        "(Soon|By and by) a {friend} came down the road, (looking very sad|with tears in its eyes).",
        '"I have lost my {thing}(, and I have looked everywhere|)!" cried the {friend}.',
        "The {hero} (wanted to keep it, but gave it back|gave it back at once), and the {friend} danced for joy.",
    ],
    [
        "(One night|One cold winter) (a great storm came|the snow fell thick and fast), "
        "and there was a knock at the door.",
        "It was a poor {friend}, (wet and cold|tired and hungry).",
        '"Come in," said the {hero}, "and (sit by the fire|share my supper)."',
        "(In the morning|When the sun came out) the {friend} gave the {hero} a {thing} to say thank you.",
    ],
    [
        '"I can run faster than anyone," the {hero} said (one day|every morning).',
        '"(Then let us have a race|We shall see about that)," said a (small|quiet) {friend}, and off they went.',
        "But the {hero} (stopped to rest|sat down to eat) {spot}, and fell fast asleep.",
        "The {friend} (walked on and won|came in first), and the {hero} (had to laugh|never boasted again).",
    ],
]
ENDINGS = [
    "From that day on, the {hero} and the {friend} were the best of friends.",
    "Then the {hero} and the {friend} went home together and had tea.",
    "And the {hero} and the {friend} lived happily ever after.",
]


def expand(rng: Random, template: str) -> str:
    """Replace each `(a|b)` with one of its alternatives, and leave the slots as they are."""

    def choose(match: re.Match[str]) -> str:
        alternatives = match[1].split("|")
        return rng.choice(alternatives)

    return CHOICE_PATTERN.sub(choose, template)


def story(rng: Random, hero: str) -> str:
    """Draw a story about `hero`, which is one of `ANIMALS`."""
    opening = rng.choice(OPENINGS)
    plot = rng.choice(PLOTS)
    ending = rng.choice(ENDINGS)
    template = expand(rng, " ".join([opening, *plot, ending]))
    slots = {slot: rng.choice(values) for slot, values in SLOTS.items()}
    return template.format(hero=hero, **slots)
