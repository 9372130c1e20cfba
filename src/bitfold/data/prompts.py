"""The built-in prompts, as scripts for one model's chat template."""

import json
import random
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count, cycle, islice
from typing import Any

import yaml

from bitfold.data.builtin import mix_file
from bitfold.models.chat import STAND_IN, end_of_turn, render_turns, thinks
from bitfold.models.sampling import Script

TEMPERATURE = 0.8  # llama.cpp's default
# Left alone, a talkative model would spend a whole row on one subject.
LONGEST_ANSWER = 160
TURNS_PER_CHAT = 12
KINDS = ("talk", "code", "languages", "talk", "sums", "languages", "code", "talk")
# One chat in this many has tools, one in this many a system prompt, and so on.
WITH_TOOLS, WITH_SYSTEM, FOLLOW_UP = 12, 4, 4


@cache
def prompts() -> dict[str, Any]:
    return dict(yaml.safe_load(mix_file("prompts.yaml")))


class Prompter:
    def __init__(self, tokenizer: Any, seed: int) -> None:
        self._tokenizer, self._seed = tokenizer, seed
        self._end = end_of_turn(tokenizer)
        self._thinks = thinks(tokenizer)

    def chats(self) -> Iterator[Script]:
        """Yield chats of many turns, without end. A model that can think does so in half."""
        rng, texts = random.Random(self._seed), prompts()
        by_kind = {kind: cycle(rng.sample(texts[kind], len(texts[kind]))) for kind in KINDS}
        for index in count():
            options = {"enable_thinking": index % 2 == 0} if self._thinks else {}
            # Few turns fit in a row, so each chat starts at another kind.
            kinds = islice(cycle(KINDS), index % len(KINDS), None)
            first, second, third = (next(by_kind[kind]) for kind in islice(kinds, 3))
            later = [second, third]
            later += [rng.choice(texts[kind]) for kind in islice(kinds, TURNS_PER_CHAT - 3)]
            if rng.randrange(FOLLOW_UP) == 0:
                later.insert(0, rng.choice(texts["follow_ups"]))
            if index % WITH_TOOLS == WITH_TOOLS - 1:
                opening = self._with_tools(rng.choice(texts["tool_requests"]), options)
            else:
                system = rng.choice(texts["systems"]) if rng.randrange(WITH_SYSTEM) == 0 else None
                opening = self._opening(first, system, options)
            yield self._script(
                [opening, *self._next_turns(later, options)],
                index,
                None if options.get("enable_thinking") else LONGEST_ANSWER,
            )

    def about(self, document: list[int], index: int, length: int) -> Script:
        """Return a chat about a document, which is cut so that the prompt has `length` tokens."""
        questions = prompts()["about_documents"]
        text = self._render([("user", f"{STAND_IN}\n\n{questions[index % len(questions)]}")], {})
        before, after = map(self._encode, text.split(STAND_IN, 1))
        opening = before + document[: length - len(before) - len(after)] + after
        later = self._next_turns(prompts()["follow_ups"], {})
        return self._script([opening, *later], -1 - index, None)

    def held_out(self, answers: int, longest: int) -> list[Script]:
        """Return single questions that calibration never sees. They repeat if there are too few."""
        return self.single_turns(islice(cycle(prompts()["held_out"]), answers), longest)

    def single_turns(self, questions: Iterable[str], longest: int) -> list[Script]:
        return [
            self._script([self._opening(question, None, {})], index, longest)
            for index, question in enumerate(questions)
        ]

    def _script(self, turns: list[list[int]], index: int, longest: int | None) -> Script:
        closing = [] if self._end is None else [self._end]
        return Script(turns, (self._seed << 20) + index, TEMPERATURE, longest, closing)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _render(self, turns: list[tuple[str, str]], options: dict[str, Any]) -> str:
        return render_turns(self._tokenizer, turns, add_generation_prompt=True, **options)

    def _try_render(self, turns: list[tuple[str, str]], options: dict[str, Any]) -> str:
        try:
            return self._render(turns, options)
        except Exception:  # Templates raise what they like, at a role that they lack.
            return ""

    def _opening(self, question: str, system: str | None, options: dict[str, Any]) -> list[int]:
        """A template that has no system turn gets that text before the question."""
        if system is None:
            return self._encode(self._render([("user", question)], options))
        text = self._try_render([("system", system), ("user", question)], options)
        if system in text:
            return self._encode(text)
        return self._opening(f"{system}\n\n{question}", None, options)

    def _with_tools(self, question: str, options: dict[str, Any]) -> list[int]:
        functions = prompts()["tools"]
        tools = [{"type": "function", "function": function} for function in functions]
        text = self._try_render([("user", question)], options | {"tools": tools})
        if functions[0]["name"] in text:
            return self._encode(text)
        return self._opening(
            question, f"{prompts()['tool_system']}\n{json.dumps(functions)}", options
        )

    def _next_turns(self, questions: list[str], options: dict[str, Any]) -> list[list[int]]:
        """Return what follows the token that ends an answer, up to the answer to each question."""
        turns = []
        for question in questions:
            chat = [("user", "Hello"), ("assistant", STAND_IN), ("user", question)]
            if after := self._try_render(chat, options).partition(STAND_IN)[2].lstrip():
                turns.append(self._encode(after)[1:])
            else:  # The template takes one turn only, so a new chat starts.
                turns.append(self._opening(question, None, options))
        return turns
