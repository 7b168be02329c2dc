"""Generates chats from templates: small talk, stories, copying, one tool, and an apology for anything else.

A seed stands for the same chats only as long as the random draws keep their order.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from . import phrases, stories

Message = dict[str, Any]

# These are the first and the last code point of some scripts.
PRINTABLE_ASCII = (0x20, 0x7E)
ACCENTED_LATIN_TO_CYRILLIC = (0xC0, 0x44F)
CHINESE = (0x4E00, 0x9FA5)


@dataclass
class Chat:
    """The messages of a chat, and the keywords that `apply_chat_template` gets with them."""

    messages: list[Message]
    options: dict[str, Any]


def user_message(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant_message(reasoning: str, response: str) -> Message:
    return {"role": "assistant", "reasoning_content": reasoning, "content": response}


def simple_turn(question: str, reasoning: str, response: str) -> list[Message]:
    return [user_message(question), assistant_message(reasoning, response)]


class ChatWriter:
    """Draws random chats. A turn is a message of the user with all that answers it.

    `sentences` are things for the user to say. A city is invented with the probability `invented_city_share`, and is
    otherwise one of `cities`.
    """

    def __init__(self, seed: int, sentences: list[str], cities: list[str], invented_city_share: float = 0.7) -> None:
        self.rng = Random(seed)
        self.sentences = sentences
        self.cities = cities
        self.invented_city_share = invented_city_share
        self.words = sorted({word for sentence in sentences for word in re.findall(r"\b[a-z]{3,}\b", sentence)})

    def chat(self) -> Chat:
        """Draw the next chat."""
        has_tool = self.chance(0.35)
        messages = []
        if self.chance(0.25):
            messages.append(self.system_message())
        num_turns = self.rng.choice([1, 2, 2, 3, 3, 4] if has_tool else [1, 1, 2, 3, 4, 5, 7])
        for _ in range(num_turns):
            if has_tool and self.chance(0.7):
                messages += self.weather_turn(messages)
            else:
                messages += self.turn_without_call(has_tool)

        options: dict[str, Any] = {}
        if has_tool:
            options["tools"] = [self.weather_tool()]
        if self.chance(0.35):
            options["thinking"] = False
        elif self.chance(0.3):
            options["thinking_effort"] = self.rng.choice(["low", "high", None])
        return Chat(messages, options)

    # Words and sentences

    def chance(self, probability: float) -> bool:
        """Return true with this probability."""
        return self.rng.random() < probability

    def fill(self, templates: list[str], **slots: object) -> str:
        """Pick one of the templates, make its choices, and fill its slots."""
        template = self.rng.choice(templates)
        return stories.expand(self.rng, template).format(**slots)

    def fill_casually(self, templates: list[str], **slots: object) -> str:
        """Fill a template as people type: sometimes with no capital letter, or with no closing punctuation."""
        text = self.fill(templates, **slots)
        if self.chance(0.2):
            text = text[0].lower() + text[1:]
        if self.chance(0.25):
            text = text.rstrip(".?!")
        return text

    def some_sentences(self, counts: list[int]) -> list[str]:
        """Draw one of `counts`, and then that many sentences."""
        return self.rng.sample(self.sentences, self.rng.choice(counts))

    def name(self) -> str:
        """Invent a name. There are too many to learn by heart, so the model can only copy them."""
        if self.chance(0.4):
            return self.rng.choice(self.words)[:8].capitalize()
        num_syllables = self.rng.choice([1, 2, 2, 3])
        return "".join(self.fill(phrases.SYLLABLES) for _ in range(num_syllables)).capitalize()

    def city(self) -> str:
        if not self.chance(self.invented_city_share):
            return self.rng.choice(self.cities)
        num_words = 2 if self.chance(0.12) else 1
        return " ".join(self.name() for _ in range(num_words))

    def system_message(self) -> Message:
        num_sentences = self.rng.choice([0, 0, 0, 1, 2])
        instruction = self.fill(phrases.SYSTEM_MESSAGES)
        sentences = self.rng.sample(self.sentences, num_sentences)
        return {"role": "system", "content": " ".join([instruction, *sentences])}

    # Turns that call no tool

    def turn_without_call(self, has_tool: bool) -> list[Message]:
        """Draw a kind of turn by its weight, and write one."""
        weights: dict[Callable[[], list[Message]], int] = {
            self.small_talk_turn: 40,
            self.story_turn: 13,
            self.repetition_turn: 14,
            self.introduction_turns: 7,
            self.apology_turn: 22,
            self.missing_tool_turn: 0 if has_tool else 5,
        }
        [write_turn] = self.rng.choices(list(weights), list(weights.values()))
        return write_turn()

    def small_talk_turn(self) -> list[Message]:
        # The first two topics, greetings and "who are you", count twice because people try them first.
        topic = self.rng.choice(phrases.SMALL_TALK + phrases.SMALL_TALK[:2])
        question = self.fill_casually(topic.questions)
        return simple_turn(question, topic.reasoning, self.fill([topic.response]))

    def story_turn(self) -> list[Message]:
        hero = self.rng.choice(stories.ANIMALS)
        about = self.fill(phrases.STORY_SUBJECTS, hero=hero).replace(" a owl", " an owl")
        request = self.fill_casually(phrases.STORY_REQUESTS, about=about)
        reasoning = f"The user wants a story. I will tell the one about the {hero}."
        return simple_turn(request, reasoning, stories.story(self.rng, hero))

    def repetition_turn(self) -> list[Message]:
        return self.turn_that_repeats(" ".join(self.some_sentences([1, 1, 2])))

    def turn_that_repeats(self, text: str) -> list[Message]:
        request = self.fill(phrases.REPEAT_REQUESTS, text=text)
        return simple_turn(request, "I should repeat the words exactly.", text)

    def introduction_turns(self) -> list[Message]:
        """Write a turn in which the user gives a name, and sometimes a second one that asks for it."""
        name = self.name()
        introduction = self.fill_casually(phrases.INTRODUCTIONS, name=name)
        messages = simple_turn(introduction, f"The user is called {name}.", f"Nice to meet you, {name}!")
        if self.chance(0.4):
            question = self.fill_casually(phrases.NAME_QUESTIONS)
            messages += simple_turn(question, "The user told me earlier.", f"Your name is {name}.")
        return messages

    def apology_turn(self) -> list[Message]:
        return simple_turn(self.hard_request(), "I do not know this. I should say so.", phrases.APOLOGY)

    def hard_request(self) -> str:
        """Draw something that a toy cannot answer: sentences from the books, random characters or a real question."""
        draw = self.rng.random()
        if draw < 0.3:
            return " ".join(self.some_sentences([1, 1, 1, 2, 5]))
        if draw < 0.4:
            return self.random_characters()
        word, other = self.rng.sample(self.words, 2)
        return self.fill_casually(
            phrases.HARD_REQUESTS,
            word=word,
            other=other,
            number=self.rng.randrange(30),
            second=self.rng.randrange(12),
            name=self.name(),
            city=self.city(),
        )

    def random_characters(self) -> str:
        """Draw a short text that stands in for code, for another language or for an empty message."""
        first, last = self.rng.choice([PRINTABLE_ASCII, PRINTABLE_ASCII, ACCENTED_LATIN_TO_CYRILLIC, CHINESE])
        length = self.rng.randrange(12)
        return "".join(chr(self.rng.randint(first, last)) for _ in range(length))

    def missing_tool_turn(self) -> list[Message]:
        question = self.fill_casually(phrases.WEATHER_QUESTIONS, city=self.city())
        return simple_turn(question, "I have no tool for the weather.", "I cannot look up the weather without a tool.")

    # The weather tool

    def weather_turn(self, history: list[Message]) -> list[Message]:
        """Write a question about the weather, the tool call, its result and the answer."""
        city = self.city()
        degrees = self.rng.randint(-12, 39)
        sky = self.rng.choice(phrases.SKIES)

        follows_weather_turn = len(history) > 1 and history[-2]["role"] == "tool"
        is_follow_up = follows_weather_turn and self.chance(0.4)
        question_templates = phrases.WEATHER_FOLLOW_UPS if is_follow_up else phrases.WEATHER_QUESTIONS
        question = user_message(self.fill_casually(question_templates, city=city))

        call = assistant_message(f"The user asks about the weather in {city}. I should call the tool.", "")
        call["tool_calls"] = [{"type": "function", "function": {"name": "get_weather", "arguments": {"city": city}}}]

        if self.chance(0.2):
            result_templates = phrases.TEMPERATURE_RESULTS
            weather = f"{degrees}°C"
        else:
            result_templates = phrases.WEATHER_RESULTS
            weather = f"{degrees}°C and {sky}"
        result = {"role": "tool", "content": self.fill(result_templates, city=city, degrees=degrees, sky=sky)}
        answer = assistant_message(f"The tool says {weather}.", f"It is {weather} in {city}.")
        return [question, call, result, answer]

    def weather_tool(self) -> dict[str, Any]:
        """Draw a declaration of `get_weather`, with or without the optional parts, as callers write it."""
        city_schema = {"type": "string"}
        parameters: dict[str, Any] = {"type": "object", "properties": {"city": city_schema}}
        function = {"name": "get_weather", "parameters": parameters}
        if self.chance(0.8):
            function["description"] = self.fill(phrases.TOOL_DESCRIPTIONS)
        if self.chance(0.3):
            city_schema["description"] = self.fill(phrases.CITY_DESCRIPTIONS)
        if self.chance(0.7):
            parameters["required"] = ["city"]
        return {"type": "function", "function": function}


class CopyingWriter(ChatWriter):
    """Draws chats that practise hard copying, of texts with repeated words and of names with doubled letters.

    An induction head predicts what followed the current token earlier. Where a token comes twice, that alone skips
    ahead or loops for ever.
    """

    def turn_without_call(self, has_tool: bool) -> list[Message]:
        words = self.rng.choice(self.sentences).split()
        if self.chance(0.5):
            words += self.rng.choice(self.sentences).split()
        for _ in range(self.rng.randrange(4)):
            source = self.rng.choice([words, words, self.words, stories.ANIMALS])
            extra_word = self.rng.choice(source)
            words.insert(self.rng.randrange(1, len(words) + 1), extra_word)
        return self.turn_that_repeats(" ".join(words))

    def name(self) -> str:
        name = super().name()
        doubled_index = self.rng.randrange(len(name))
        if self.chance(0.3):
            return name[: doubled_index + 1] + name[doubled_index:].lower()
        return name
