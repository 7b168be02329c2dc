"""Chats generated from the templates: small talk, stories, copying, one tool, and an apology for the rest."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from . import phrases, stories

Message = dict[str, Any]


@dataclass
class Chat:
    messages: list[Message]
    options: dict[str, Any]  # keywords for apply_chat_template


def exchange(question: str, reasoning: str, response: str) -> list[Message]:
    return [{"role": "user", "content": question}, reply(reasoning, response)]


def reply(reasoning: str, response: str) -> Message:
    return {"role": "assistant", "reasoning_content": reasoning, "content": response}


class ChatWriter:
    """Draws random chats. `sentences` are things for the user to say, and `made_up` is the share of invented names."""

    def __init__(self, seed: int, sentences: list[str], cities: list[str], made_up: float = 0.7) -> None:
        self.rng, self.sentences, self.cities, self.made_up = Random(seed), sentences, cities, made_up
        self.words = sorted({word for sentence in sentences for word in re.findall(r"\b[a-z]{3,}\b", sentence)})

    def chat(self) -> Chat:
        has_tool = self.rng.random() < 0.35
        messages = [{"role": "system", "content": self.system_message()}] if self.rng.random() < 0.25 else []
        for _ in range(self.rng.choice([1, 2, 2, 3, 3, 4] if has_tool else [1, 1, 2, 3, 4, 5, 7])):
            messages += self.weather(messages) if has_tool and self.rng.random() < 0.7 else self.turn(has_tool)
        options: dict[str, Any] = {"tools": [self.tool()]} if has_tool else {}
        if self.rng.random() < 0.35:
            options["thinking"] = False
        elif self.rng.random() < 0.3:
            options["thinking_effort"] = self.rng.choice(["low", "high", None])
        return Chat(messages, options)

    def turn(self, has_tool: bool) -> list[Message]:
        weights: dict[Callable[[], list[Message]], int] = {
            self.small_talk: 40,
            self.story: 13,
            self.repetition: 14,
            self.introduction: 7,
            self.apology: 22,
            self.weather_without_tool: 0 if has_tool else 5,
        }
        return self.rng.choices(list(weights), list(weights.values()))[0]()

    def fill(self, templates: list[str], **slots: object) -> str:
        return stories.expand(self.rng, self.rng.choice(templates)).format(**slots)

    def typed(self, templates: list[str], **slots: object) -> str:
        """As people type: sometimes with no capital, or no closing mark."""
        text = self.fill(templates, **slots)
        text = text[0].lower() + text[1:] if self.rng.random() < 0.2 else text
        return text.rstrip(".?!") if self.rng.random() < 0.25 else text

    def name(self) -> str:
        """Too varied to learn by heart, so it can only be copied."""
        if self.rng.random() < 0.4:
            return self.rng.choice(self.words)[:8].capitalize()
        syllables = (self.fill(phrases.SYLLABLES) for _ in range(self.rng.choice([1, 2, 2, 3])))
        return "".join(syllables).capitalize()

    def city(self) -> str:
        if self.rng.random() >= self.made_up:
            return self.rng.choice(self.cities)
        return " ".join(self.name() for _ in range(1 + (self.rng.random() < 0.12)))

    def system_message(self) -> str:
        count = self.rng.choice([0, 0, 0, 1, 2])
        return " ".join([self.fill(phrases.SYSTEM_MESSAGES), *self.rng.sample(self.sentences, count)])

    def small_talk(self) -> list[Message]:
        # Greetings and "who are you" come first in the table, and are what people try first.
        questions, reasoning, response = self.rng.choice(phrases.SMALL_TALK + phrases.SMALL_TALK[:2])
        return exchange(self.typed(questions), reasoning, self.fill([response]))

    def story(self) -> list[Message]:
        hero = self.rng.choice(stories.ANIMALS)
        about = self.fill(["", " about (a|a|a little|the) {hero}"], hero=hero).replace(" a owl", " an owl")
        reasoning = f"The user wants a story. I will tell the one about the {hero}."
        return exchange(self.typed(phrases.STORY_REQUESTS, about=about), reasoning, stories.story(self.rng, hero))

    def repetition(self) -> list[Message]:
        return self.repetition_of(" ".join(self.rng.sample(self.sentences, self.rng.choice([1, 1, 2]))))

    def repetition_of(self, text: str) -> list[Message]:
        return exchange(self.fill(phrases.REPEAT_REQUESTS, text=text), "I should repeat the words exactly.", text)

    def introduction(self) -> list[Message]:
        name = self.name()
        greeting = f"Nice to meet you, {name}!"
        messages = exchange(self.typed(phrases.INTRODUCTIONS, name=name), f"The user is called {name}.", greeting)
        if self.rng.random() < 0.4:
            question = self.typed(phrases.NAME_QUESTIONS)
            messages += exchange(question, "The user told me earlier.", f"Your name is {name}.")
        return messages

    def apology(self) -> list[Message]:
        return exchange(self.hard_request(), "I do not know this. I should say so.", phrases.APOLOGY)

    def hard_request(self) -> str:
        kind = self.rng.random()
        if kind < 0.3:
            return " ".join(self.rng.sample(self.sentences, self.rng.choice([1, 1, 1, 2, 5])))
        if kind < 0.4:  # stands in for code, other languages and an empty message
            first, last = self.rng.choice([(0x20, 0x7E), (0x20, 0x7E), (0xC0, 0x44F), (0x4E00, 0x9FA5)])
            return "".join(chr(self.rng.randint(first, last)) for _ in range(self.rng.randrange(12)))
        word, other = self.rng.sample(self.words, 2)
        numbers = {"number": self.rng.randrange(30), "second": self.rng.randrange(12)}
        return self.typed(phrases.HARD_REQUESTS, word=word, other=other, name=self.name(), city=self.city(), **numbers)

    def weather_without_tool(self) -> list[Message]:
        question = self.typed(phrases.WEATHER_QUESTIONS, city=self.city())
        return exchange(question, "I have no tool for the weather.", "I cannot look up the weather without a tool.")

    def weather(self, earlier: list[Message]) -> list[Message]:
        """A question, the call, its result and the answer."""
        city, degrees, sky = self.city(), self.rng.randint(-12, 39), self.rng.choice(phrases.SKIES)
        follows = len(earlier) > 1 and earlier[-2]["role"] == "tool" and self.rng.random() < 0.4
        question = self.typed(phrases.WEATHER_FOLLOW_UPS if follows else phrases.WEATHER_QUESTIONS, city=city)
        messages = exchange(question, f"The user asks about the weather in {city}. I should call the tool.", "")
        call = {"name": "get_weather", "arguments": {"city": city}}
        messages[-1]["tool_calls"] = [{"type": "function", "function": call}]
        bare = self.rng.random() < 0.2
        templates = phrases.BARE_WEATHER_RESULTS if bare else phrases.WEATHER_RESULTS
        result = {"role": "tool", "content": self.fill(templates, city=city, degrees=degrees, sky=sky)}
        weather = f"{degrees}°C" if bare else f"{degrees}°C and {sky}"
        return [*messages, result, reply(f"The tool says {weather}.", f"It is {weather} in {city}.")]

    def tool(self) -> dict[str, Any]:
        """The declaration of get_weather, in the variety that callers write it."""
        city = {"type": "string"}
        parameters: dict[str, Any] = {"type": "object", "properties": {"city": city}}
        function = {"name": "get_weather", "parameters": parameters}
        if self.rng.random() < 0.8:
            function["description"] = self.fill(phrases.TOOL_DESCRIPTIONS)
        if self.rng.random() < 0.3:
            city["description"] = self.fill(["(The city|City name|The name of the city)(.|)"])
        if self.rng.random() < 0.7:
            parameters["required"] = ["city"]
        return {"type": "function", "function": function}


class CopyingWriter(ChatWriter):
    """Chats that dwell on hard copying. Where a token comes twice, simple induction skips ahead or loops for ever."""

    def turn(self, has_tool: bool) -> list[Message]:
        words = self.rng.choice(self.sentences).split()
        if self.rng.random() < 0.5:
            words += self.rng.choice(self.sentences).split()
        for _ in range(self.rng.randrange(4)):
            extra = self.rng.choice(self.rng.choice([words, words, self.words, stories.ANIMALS]))
            words.insert(self.rng.randrange(1, len(words) + 1), extra)
        return self.repetition_of(" ".join(words))

    def name(self) -> str:
        name = super().name()
        doubled = self.rng.randrange(len(name))
        return name[: doubled + 1] + name[doubled:].lower() if self.rng.random() < 0.3 else name
