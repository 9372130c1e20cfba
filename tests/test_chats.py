"""Conversations: all of a row reaches the template, and the labels are what the model must say."""

import json
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from bitfold.config.params import Columns
from bitfold.data.chats import ChatEncoder
from bitfold.data.encoding import Encoder
from bitfold.data.formats import RowReader
from bitfold.data.readers import Row
from bitfold.data.store import IGNORED
from bitfold.errors import BitfoldError
from tests.test_data import write_rows
from tests.test_files import examples
from tests.tiny import CHAT_TEMPLATE, make_tokenizer

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
SAID = "{{ (m.content or '') | trim }}" + CALLS
ANSWER = "{{ (m.content or '').split('</think>')[-1] | trim }}" + CALLS
REASONING = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"


def turns_as(body, after=PROMPT, before=TOOLS, header="{{ m.role }}"):
    loop = f"{{% for m in messages %}}<|start|>{header}\n{body}<|end|>\n{{% endfor %}}"
    return before + loop + after


@dataclass(frozen=True)
class Style:
    template: str
    end: str = "<|end|>"
    reads_reasoning: bool = False
    keeps_history: bool = True
    opens_thought: bool = False


STYLES = {
    "markers": Style(turns_as(REASONING + SAID), reads_reasoning=True),
    "an end token after the last turn": Style(
        turns_as(SAID, PROMPT.replace("{% endif", "{% else %}<|endoftext|>{% endif"))
    ),
    "always a prompt": Style(turns_as(SAID, "<|start|>assistant\n{{ '' }}")),
    "numbered turns": Style(
        turns_as(
            SAID,
            PROMPT.replace("assistant", "assistant {{ messages | length + 1 }}"),
            header="{{ m.role }} {{ loop.index }}",
        )
    ),
    "the prompt closes the user's turn": Style(
        TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}" + SAID + "<|endoftext|>"
        "{% else %}[{{ m.role }}] {{ m.content }}<|end|>{% endif %}{% endfor %}",
        end="<|endoftext|>",
    ),
    "earlier reasoning is cut": Style(
        turns_as("{% if loop.last %}" + REASONING + SAID + "{% else %}" + ANSWER + "{% endif %}"),
        reads_reasoning=True,
        keeps_history=False,
    ),
    "all reasoning is cut": Style(turns_as(ANSWER), keeps_history=False),
    "the prompt opens the reasoning": Style(
        turns_as(ANSWER, PROMPT.replace("\n", "\n<think>\n")),
        keeps_history=False,
        opens_thought=True,
    ),
}
TOOL = {"type": "function", "function": {"name": "weigh", "parameters": {"maximum": 1.5}}}
CALL = {"type": "function", "function": {"name": "weigh", "arguments": {"box": 7, "wet": None}}}
WORDS = st.sampled_from(["user", "assistant", "None", "é中", "1", "a b", "x\ny", "the value"])


@cache
def tokenizer_of(template):
    return make_tokenizer(template)


def encoded(row, template, seq_len=10_000):
    example = row if hasattr(row, "chat") else RowReader("auto", Columns()).read(Row("here", row))
    encoder = ChatEncoder(Encoder(tokenizer_of(template), False, False), seq_len)
    return encoder.rows(example.chat, example.where), encoder


def learnt(rows, template):
    """Each run of labels, with all that the model has read before it."""
    found, decode = [], tokenizer_of(template).decode
    for row in rows:
        for is_label, run in groupby(enumerate(row.labels), lambda own: own[1] != IGNORED):
            places, labels = zip(*run, strict=True)
            if is_label:
                assert list(labels) == row.input_ids[places[0] : places[-1] + 1]
                found.append((decode(row.input_ids[: places[0]]), decode(labels)))
    return sorted(found, key=lambda pair: pair[0].count("<|"))


@st.composite
def conversations(draw, style):
    """The turns, and for each that is to be learnt its index and what the model must say."""
    turns = [{"role": "system", "content": draw(WORDS)}] if draw(st.booleans()) else []
    expected, asks = [], "user"
    for _ in range(draw(st.sampled_from([1, 2, 3, 9]))):
        turns.append({"role": asks, "content": draw(WORDS)})
        words, thought = draw(WORDS), draw(WORDS)
        turn, said = {"role": "assistant", "content": words}, words
        kinds = ["plain", "inline", "call", *["field"] * style.reads_reasoning]
        kind = "inline" if style.opens_thought else draw(st.sampled_from(kinds))
        if kind == "call":
            turn |= {"content": draw(st.sampled_from([None, "", words])), "tool_calls": [CALL]}
            said = f"{turn['content'] or ''}<call>{json.dumps(CALL['function'])}</call>"
        elif kind != "plain":
            said = f"<think>{thought}</think>{words}"
            turn |= {"content": said} if kind == "inline" else {"reasoning_content": thought}
        if switch := draw(st.sampled_from([None, None, None, {"weight": 0}, {"train": False}])):
            turn |= switch
        else:
            said = said.removeprefix("<think>") if style.opens_thought else said
            expected.append((len(turns), said + style.end))
        turns.append(turn)
        asks = "tool" if kind == "call" else "user"
    return turns, expected


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
@settings(max_examples=25)
@given(data=st.data(), tools=st.sampled_from([None, [TOOL]]))
def test_labels_are_what_the_model_must_say_after_each_prompt(style, data, tools):
    turns, expected = data.draw(conversations(style))
    rows, _ = encoded({"messages": turns, "tools": tools}, style.template)
    render = tokenizer_of(style.template).apply_chat_template
    assert learnt(rows, style.template) == [
        (render(turns[:at], tools=tools, add_generation_prompt=True, tokenize=False), said)
        for at, said in expected
    ]
    if style.keeps_history:
        assert [row.input_ids for row in rows] == [render(turns, tools=tools)["input_ids"]]


QUESTION, REPLY = {"role": "user", "content": "Box 7?"}, {"role": "assistant", "content": "2 kg."}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "2"}
WHOLE = {"messages": [QUESTION, CALLING, RESULT, REPLY], "tools": [TOOL]}
AS_TEXT = CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}
LAYOUTS = {
    "TRL": WHOLE,
    "JSON in cells": {key: json.dumps(own) for key, own in WHOLE.items()},
    "OpenAI": WHOLE
    | {
        "messages": [
            QUESTION,
            {"role": "assistant", "tool_calls": [{"function": AS_TEXT}]},
            RESULT,
            REPLY,
        ]
    },
    "OpenAI's functions": {
        "messages": [
            QUESTION,
            {"role": "assistant", "function_call": AS_TEXT},
            {"role": "function", "content": 2},
            REPLY | {"tool_calls": None},
        ],
        "functions": [TOOL["function"]],
    },
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "Box 7?"},
            {"from": "function_call", "value": json.dumps(CALL["function"])},
            {"from": "observation", "value": "2"},
            {"from": "gpt", "value": "2 kg."},
        ],
        "tools": json.dumps([TOOL]),
    },
    "prompt and completion": {
        "prompt": [QUESTION],
        "completion": [CALLING, RESULT, REPLY],
        "tools": [TOOL],
    },
    "parts": WHOLE
    | {
        "messages": [
            QUESTION | {"content": [{"type": "text", "text": "Box "}, "7?"]},
            CALLING,
            RESULT,
            REPLY,
        ]
    },
}
MARKERS = STYLES["markers"].template


@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_the_templates_tokens(tmp_path, row):
    (example,) = examples(write_rows(tmp_path / "a.jsonl", [row]))
    (found,), encoder = encoded(example, MARKERS)
    whole = tokenizer_of(MARKERS).apply_chat_template(WHOLE["messages"], tools=[TOOL])
    assert found.input_ids == whole["input_ids"]
    call = '<call>{"name": "weigh", "arguments": {"box": 7, "wet": null}}</call><|end|>'
    assert [said for _, said in learnt([found], MARKERS)] == [call, "2 kg.<|end|>"]
    assert not encoder.unread


def test_the_nulls_that_parquet_adds_do_not_reach_the_template(tmp_path):
    def row(**arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"messages": [QUESTION, CALLING | {"tool_calls": [call]}]}

    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([row(a=1), row(b=2)]), tmp_path / "a.parquet"
    )
    rows, _ = encoded(examples(tmp_path / "a.parquet")[1], MARKERS)
    assert '"arguments": {"b": 2}}' in learnt(rows, MARKERS)[0][1]


@pytest.mark.parametrize(
    ("body", "row", "said"),
    [
        (SAID, {"prompt": [QUESTION, REPLY, QUESTION], "completion": "Yes."}, ["Yes.<|end|>"]),
        (SAID, {"messages": [REPLY, QUESTION, REPLY, QUESTION]}, ["2 kg.<|end|>"]),
        ("{{ m.content }}" + CALLS, {"messages": [QUESTION, CALLING]}, ["<call>"]),
        (
            "{% for c in m.tool_calls or [] %}{{ 'f' + c.function.arguments }}"
            "{% else %}{{ m.content }}{% endfor %}",
            {"messages": [QUESTION, CALLING]},
            ['f{"box": 7'],
        ),
        (
            "{% for p in m.content %}({{ p.text }}){% endfor %}",
            {"messages": [own | {"content": ["a", "b"]} for own in (QUESTION, REPLY)]},
            ["(a)(b)<|end|>"],
        ),
        (
            SAID + "{{ mood }}",
            {"messages": [QUESTION, REPLY], "chat_template_kwargs": {"mood": "!"}},
            ["2 kg.!<|end|>"],
        ),
    ],
    ids=["a prompt's turns", "a greeting", "null", "arguments as text", "parts", "kwargs"],
)
def test_what_is_learnt(body, row, said):
    found = learnt(encoded(row, turns_as(body))[0], turns_as(body))
    assert [own[: len(start)] for (_, own), start in zip(found, said, strict=True)] == said


def test_without_a_marker_the_last_turn_gets_the_end_token():
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    template += PROMPT.replace("<|start|>assistant", "assistant:")
    rows, _ = encoded({"system": "Hm.", "messages": [QUESTION, REPLY] * 2}, template)
    (first, before), (_, last) = learnt(rows, template)
    assert (first[:11], before, last) == ("system:\nHm.", "2 kg.", "2 kg.<|endoftext|>")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (WHOLE, "does not write tool_calls.*model.chat_template"),
        ({"messages": [QUESTION | {"content": [{"type": "image_url"}]}]}, "turn 1: .*only text"),
        ({"messages": [QUESTION, REPLY | {"weight": 0.5}]}, "turn 2: .*1 or 0"),
        ({"messages": [QUESTION | {"train": True}, REPLY]}, "only the assistant's"),
        ({"messages": [QUESTION, {"role": "assistant"}]}, "turn 2: has no content"),
        ({"messages": [QUESTION, {"role": "critic", "content": "Bad."}, REPLY]}, "the critic's"),
        ({"messages": [{"role": "system", "content": "a"}], "system": "b"}, "one system prompt"),
        ({"messages": "[" * 5000 + "]" * 5000}, "nested over 100 deep"),
        ({"messages": [QUESTION, REPLY], "tools": "{}x"}, "tools: should be JSON"),
        ({"messages": [QUESTION | {"content": "\ud800"}]}, "surrogate"),
    ],
)
def test_what_would_teach_something_else_is_refused(row, message):
    template = CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'critic'")
    with pytest.raises(BitfoldError, match=f"^here.*{message}"):
        encoded(row, template)


def test_text_that_a_template_drops_beside_a_call_is_named():
    template = turns_as("{% if not m.tool_calls %}{{ m.content }}{% endif %}" + CALLS)
    _, encoder = encoded({"messages": [QUESTION, CALLING | {"content": "Wait."}]}, template)
    assert list(encoder.unread) == ["content beside tool_calls"]


def test_an_answer_that_does_not_follow_its_prompt_is_noted():
    _, encoder = encoded(
        {"messages": [QUESTION, REPLY]}, STYLES["the prompt opens the reasoning"].template
    )
    assert encoder.ending_of_prompt == "<think>"


def test_renders_grow_in_proportion_to_the_turns(monkeypatch):
    rendered, render = [], ChatEncoder._render

    def counting(self, chat, turns, as_prompt=False):
        rendered.append(len(turns))
        return render(self, chat, turns, as_prompt)

    def work(exchanges, seq_len=10_000):
        rendered.clear()
        (row,), _ = encoded({"messages": [QUESTION, REPLY] * exchanges}, MARKERS, seq_len)
        assert row.truncated == (seq_len < 10_000)
        return sum(rendered)

    monkeypatch.setattr(ChatEncoder, "_render", counting)
    assert work(200, 64) < work(200) < 12 * work(20)


def test_unread_fields_are_named_and_a_template_of_ones_own_ships(project, tmp_path, capsys):
    rows = [
        {
            "id": n,
            "empty": "",
            "tools": [TOOL],
            "messages": [QUESTION | {"content": str(n)}, REPLY | {"reasoning_content": "So."}],
        }
        for n in range(4)
    ]
    rows[0]["messages"].append({"role": "Asistant", "content": "3 kg."})
    changes = {"data": {"train": write_rows(tmp_path / "a.jsonl", rows), "seq_len": 200}}
    found = project.run(changes, "tokenize").metrics("tokenize")["train"]
    assert found["unknown_roles"] == ["asistant"]
    assert found["unused"] == ["id", "reasoning_content", "tools"]
    assert "reasoning_content, tools, which the chat template does not" in capsys.readouterr().err

    (tmp_path / "own.jinja").write_text(MARKERS)
    changes |= {"model.chat_template": str(tmp_path / "own.jinja"), "train.method": "none"}
    assert project.run(changes, "export").metrics("tokenize")["train"]["unused"] == ["id"]
    folder = project.artifact("export/compressed-tensors")
    assert AutoTokenizer.from_pretrained(folder).chat_template == MARKERS
