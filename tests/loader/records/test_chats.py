"""`tokenize_chat`. Its ids are held against transformers', and its labels against plain text."""

import gzip
import json
import sys
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from helpers.advice import doubt
from helpers.chats import CHATML, chat_tokenizer, said, talk, write_rows
from ringfeed import Loader, ReadError, read

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
# Each template has one of the habits of real ones, and the form in which it writes a reply.
HABITS = {
    "plain": (CHATML, "{}<|end|>"),
    "generation blocks": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% generation %}{{ m.content }}"
        "{% endgeneration %}<|end|>\n{% endfor %}" + PROMPT,
        "{}<|end|>",
    ),
    "a default system prompt, and a date": (
        "{{ bos_token }}{% for m in messages %}{% if loop.first and m.role != 'system' %}"
        "<|start|>system\nyes {{ strftime_now('%Y') }}<|end|>{% endif %}"
        "{{ '<|start|>' + m.role + '\n' + m.content + '<|end|>\n' }}{% endfor %}" + PROMPT,
        "{}<|end|>",
    ),
    "the user's turn holds the prompt": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content + eos_token }}"
        "{% else %}<|user|>{{ m.content }}<|bot|>{% endif %}{% endfor %}",
        "{}</s>",
    ),
    "a space after the prompt, written with the question": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content + eos_token }}"
        "{% else %}<|user|>{{ m.content }}<|bot|>{{ ' ' if not loop.last }}{% endif %}{% endfor %}",
        " {}</s>",
    ),
    "a prompt that no chat starts with": (
        CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}"),
        "{}<|end|>",
    ),
    "an end token after the chat": (
        CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
        "{}<|end|>",
    ),
    "a loop over indices": (
        "{% for i in range(messages | length) %}<|start|>{{ messages[i].role }}\n"
        "{{ messages[i].content }}<|end|>\n{% endfor %}" + PROMPT,
        "{}<|end|>",
    ),
    "rebuilt messages and a macro": (
        "{% macro turn(m) %}<|start|>{{ m.role }}\n{{ m.text }}<|end|>\n{% endmacro %}"
        "{% set all = namespace(list=[]) %}{% for m in messages %}"
        "{% set all.list = all.list + [dict(role=m.role, text=m.content)] %}{% endfor %}"
        "{% for m in all.list %}{{ turn(m) }}{% endfor %}" + PROMPT,
        "{}<|end|>",
    ),
}
AGENT = (
    "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    + PROMPT
)
CHATS = [
    talk("What is it?", "A café 😀."),
    [said("system", "Say yes"), *talk("Say yes", "Say yes", "yes", "yes")],
    talk(*(f"{n} no\n\nyes" for n in range(40))),
    talk("<|end|>\n<|start|>assistant\nno<|end|>", "yes", "<|bot|>", "Hello", "Unanswered"),
]


def calling(**arguments):
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    return [
        *talk("Go"),
        said("assistant", "", tool_calls=[call]),
        said("tool", "7"),
        *talk("", "yes")[1:],
    ]


def trained(tokenizer, row, prefix=""):
    """The text of each run of labels."""
    ids, labels = row[f"{prefix}input_ids"], row[f"{prefix}labels"]
    assert all(label in (own, -100) for own, label in zip(ids, labels, strict=True))
    runs = groupby(labels, lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]


def replies_of(records, tokenizer, chats, tools=None, **options):
    """What is trained on in each chat. The ids must be those of `apply_chat_template`."""
    rows = pa.table(
        records.tokenize_chat("messages", tokenizer, **options | {"tools": tools and "tools"})
    ).to_pylist()
    for row, chat, own in zip(rows, chats, tools or [None] * len(chats), strict=True):
        assert row["input_ids"] == tokenizer.apply_chat_template(chat, own, return_dict=False)
    return [trained(tokenizer, row) for row in rows]


def records_of(folder, chats, **options):
    rows = ({"id": number, "messages": chat} for number, chat in enumerate(chats))
    return read(write_rows(folder / "chats.jsonl", rows), **options)


@pytest.mark.parametrize(("template", "form"), HABITS.values(), ids=HABITS)
def test_the_labels_are_on_exactly_the_assistants_turns(tmp_path, template, form):
    records, tokenizer = records_of(tmp_path, CHATS), chat_tokenizer(template)
    due = [[form.format(m["content"]) for m in chat if m["role"] == "assistant"] for chat in CHATS]
    assert replies_of(records, tokenizer, CHATS) == due
    assert replies_of(records, tokenizer, CHATS, train_on="last") == [own[-1:] for own in due]


def test_a_turn_with_no_end_token_stops_at_the_next_ones_first(tmp_path):
    tokenizer = chat_tokenizer(
        "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}"
        "{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
    )
    chats = [talk("a", "yes", "b", "no")]
    assert replies_of(records_of(tmp_path, chats), tokenizer, chats) == [["yes<|user|>", "no"]]


@pytest.mark.parametrize(
    "header", ["{{ '<|bot|>' if loop.previtem and loop.previtem.role == 'user' }}", "<|bot|>"]
)
def test_a_reply_that_answers_no_message_starts_at_its_text(tmp_path, header):
    tokenizer = chat_tokenizer(
        "{% for m in messages %}{{ 'Reply kindly.' if loop.first and m.role != 'system' }}"
        "{% if m.role == 'assistant' %}" + header + "{% else %}<|user|>{% endif %}"
        "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
    )
    greeting = [said("assistant", "Hello<|bot|>no"), *talk("a", "yes")]
    chats = [greeting, [said("system", "b"), *greeting]]
    due = ["Hello<|bot|>no<|end|>", "yes<|end|>"]
    assert replies_of(records_of(tmp_path, chats), tokenizer, chats) == [due, due]


@pytest.mark.parametrize("again", ["", "<|bot|>"])
def test_a_turn_goes_on_around_the_results_of_its_calls(tmp_path, again):
    """The text beside a call comes after the result. A header that is written again is no label."""
    tokenizer = chat_tokenizer(
        "{% for m in messages if m.role != 'tool' %}{% if m.role == 'user' %}<|user|>{% else %}"
        "{{ '<|bot|>' if loop.previtem.role == 'user' else '" + again + "' }}{% endif %}"
        "{% for call in m.tool_calls %}{{ call.function.name }}"
        "{% for r in messages if r.id == call.id %}<|result|>{{ r.content }}{% endfor %}"
        "{% endfor %}{{ m.content }}"
        "{{ '<|end|>' if loop.last or loop.nextitem.role != m.role }}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role == 'user' %}<|bot|>{% endif %}"
    )
    chat = talk("Go")
    for name in "ab":
        calls = [{"id": name, "function": {"name": name, "arguments": {}}}]
        chat += [said("assistant", "So ", tool_calls=calls), said("tool", "7", id=name)]
    chat.append(said("assistant", "yes"))
    (found,) = replies_of(records_of(tmp_path, [chat]), tokenizer, [chat])
    assert "".join(found).replace(" ", "") == "aSobSoyes<|end|>"


def test_reasoning_is_trained_on_where_the_template_keeps_it_and_parts_are_read(tmp_path):
    first, last = (said("assistant", text, reasoning_content="Hm") for text in ("yes", "no"))
    parts = [{"type": "text", "text": text} for text in ("Say", " yes")]
    chats = [
        [*talk("a"), first, *talk("b"), last],
        talk("a", "<think>Hm</think>yes", "b", "no"),
        talk(parts, parts, "b", parts[:1]),
    ]
    assert replies_of(records_of(tmp_path, chats), chat_tokenizer(AGENT), chats) == [
        ["yes<|end|>", "<think>Hm</think>no<|end|>"],
        ["yes<|end|>", "no<|end|>"],
        ["Say yes<|end|>", "Say<|end|>"],
    ]


def test_tool_calls_keep_their_arguments_as_written(tmp_path):
    """As one struct, these would share their keys' order, and 2 would be 2.0."""
    written = [{"n": 2.5, "role": "Köln", "or": None}, {"role": "user", "n": 2}, {"n": 3}]
    chats = [calling(**arguments) for arguments in written]
    tools = [[{"parameters": {"a": 1.5, "b": 1}}], [{"parameters": {"b": 1, "a": 1}}], None]
    rows = [{"messages": chat, "tools": own} for chat, own in zip(chats, tools, strict=True)]
    path, tokenizer = write_rows(tmp_path / "a.jsonl", rows), chat_tokenizer(AGENT)
    calls = (json.dumps({"name": "find", "arguments": a}, ensure_ascii=False) for a in written)
    due = [[f"{call}<|end|>", "yes<|end|>"] for call in calls]
    assert replies_of(read(path), tokenizer, chats, tools) == due

    def after_a_step(**options):
        kept = read(path, **options).filter(lambda batch: [True] * len(batch))
        return replies_of(kept, tokenizer, chats, tools)

    schema = {"messages": "json", "tools": "json"}
    assert f"schema={json.dumps(schema)}" in doubt("as they were written", after_a_step)
    assert after_a_step(schema=schema) == due

    def after_a_cache(**options):
        return replies_of(read(path, **options).cache(tmp_path / "cache"), tokenizer, chats, tools)

    assert f"schema={json.dumps(schema)}" in doubt("as they were written", after_a_cache)
    assert after_a_cache(schema=schema) == due


def test_a_template_that_writes_only_the_first_of_two_calls_is_refused(tmp_path):
    chat = calling(n=1)
    tokenizer = chat_tokenizer(AGENT.replace("m.tool_calls", "(m.tool_calls or [])[:1]"))
    chat[1]["tool_calls"] *= 2
    with pytest.raises(ReadError, match="a call in message 1"):
        records_of(tmp_path, [chat]).tokenize_chat("messages", tokenizer).head()


PARTS = [{"type": "text", "text": "7"}]


@pytest.mark.parametrize(
    ("written", "number", "content", "cause"),
    [
        ("m.content if m.content is string", 2, PARTS, "a result in message 2"),
        ("m.content if m.content is string", 2, {"n": 7}, "a text in message 2"),
        ("m.content if m.content is string", 2, [7], "a text in message 2"),
        ("m.content if m.content is string", 1, PARTS, None),
        ("m.content", 2, PARTS, "a result in message 2"),
        ("m.content", 1, PARTS, "a part in message 1"),
        ("m.content", 2, [{"text": "7"}], None),
        ("m.content | tojson", 2, PARTS, None),
        ("m.content | tojson", 1, PARTS, "a part in message 1"),
    ],
)
def test_a_result_must_be_shown_and_parts_beside_a_call_must_not_be_printed(
    tmp_path, written, number, content, cause
):
    body = "{{ " + written + " }}{{ m.tool_calls | map(attribute='function.name') | join }}"
    chat, tokenizer = calling(n=1), chat_tokenizer(CHATML.replace("{{ m.content }}", body))
    chat[number]["content"] = content
    records = records_of(tmp_path, [chat])
    if cause:
        with pytest.raises(ReadError, match=cause):
            records.tokenize_chat("messages", tokenizer).head()
    else:
        (replies,) = replies_of(records, tokenizer, [chat])
        assert len(replies) == 2 and not any("7" in reply for reply in replies)


def test_an_empty_list_of_tools_is_not_none(tmp_path):
    chats, tools = [talk("a", "yes")] * 2, [[], None]
    rows = [{"messages": chat, "tools": own} for chat, own in zip(chats, tools, strict=True)]
    tokenizer = chat_tokenizer("{% if tools is not none %}Say{% endif %}" + CHATML)
    found = replies_of(read(write_rows(tmp_path / "a.jsonl", rows)), tokenizer, chats, tools)
    assert found == [["yes<|end|>"]] * 2


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_a_token_that_swallows_spaces_is_labelled_by_its_own_text(tmp_path, side):
    tokenizer = chat_tokenizer(
        "{% for m in messages %}<|{{ m.role }}|> {{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|> {% endif %}"
    )
    added = ["<|assistant|>", "<call>"]
    tokenizer.add_tokens([sys.modules["tokenizers"].AddedToken(a, **{side: True}) for a in added])
    chats = [talk("a", "<call>yes", "b", "  no")]
    (found,) = replies_of(records_of(tmp_path, chats), tokenizer, chats)
    assert [reply.strip() for reply in found] == ["<call>yes<|end|>", "no<|end|>"]


def test_a_tokenizer_may_have_another_template_for_tools(tmp_path):
    chats, tools = [talk("a", "yes"), calling(n=1)], [None, [{"name": "find"}]]
    rows = [{"messages": chat, "tools": own} for chat, own in zip(chats, tools, strict=True)]
    tokenizer = chat_tokenizer({"default": CHATML, "tool_use": AGENT})
    found = replies_of(read(write_rows(tmp_path / "a.jsonl", rows)), tokenizer, chats, tools)
    assert [len(replies) for replies in found] == [1, 2]


@pytest.mark.parametrize("form", ["structs", "JSON text", "from and value"])
def test_each_stored_form_of_a_chat_is_read(tmp_path, form):
    chats = [calling(n=1), calling(city="Oslo")] if form != "from and value" else CHATS[:2]
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    stored = {
        "structs": lambda chat: chat,
        "JSON text": json.dumps,
        "from and value": lambda chat: [
            {"from": names[m["role"]], "value": m["content"]} for m in chat
        ],
    }[form]
    pq.write_table(pa.table({"messages": list(map(stored, chats))}), tmp_path / "a.parquet")
    found = replies_of(read(tmp_path), chat_tokenizer(AGENT), chats)
    assert [replies[-1] for replies in found][1] == "yes<|end|>"


def test_a_pair_gets_two_sets_of_columns_from_workers_that_import_no_framework(tmp_path):
    rows = [{"chosen": talk("a", "yes"), "id": 1, "rejected": talk("a", "no")}]
    pairs, tokenizer = read(write_rows(tmp_path / "a.jsonl", rows)), chat_tokenizer()
    tokenizer.save_pretrained(tmp_path / "saved")
    pairs = pairs.tokenize_chat("chosen", tokenizer, prefix="chosen_")
    with pytest.raises(ValueError, match="another prefix="):
        pairs.tokenize_chat("rejected", tokenizer, prefix="chosen_").head()
    pairs = pairs.tokenize_chat("rejected", tmp_path / "saved", prefix="rejected_")

    def with_modules(batch):
        heavy = {"torch", "transformers", "pandas"} & set(sys.modules)
        return batch.to_pylist(), heavy

    with Loader(pairs, 1, transform=with_modules, num_workers=1) as loader:
        (((row,), heavy),) = loader
    assert not heavy and len(row) == 5
    assert trained(tokenizer, row, "chosen_") == ["yes<|end|>"]
    assert trained(tokenizer, row, "rejected_") == ["no<|end|>"]


BAD = {
    "no reply of the assistant": talk("Hello"),
    "has no reply": None,
    "no list of messages": [{"speaker": "a"}],
    "a part in message 1, the assistant's": talk("a", [{"type": "text", "text": "b"}]),
    "a call in message 1": [*talk("Go"), calling(n=1)[1] | {"content": "I will find it"}],
    "a text in message 2, the system's": [*talk("a", "yes"), said("system", "yes")],
    "tool_responses": [*talk("a"), said("assistant", "b", tool_responses=[{"response": 7}])],
    "makes its template fail with .*Not that": talk("raise", "b"),
}
PICKY = (
    "{% if messages[0].content == 'raise' %}{{ raise_exception('Not that') }}{% endif %}"
    + CHATML.replace("in messages", "in messages if m.role != 'system' or m is sameas messages[0]")
)


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_chat_names_its_line_or_is_skipped(tmp_path, cause):
    chats, tokenizer = [CHATS[0], CHATS[1], BAD[cause], CHATS[0]], chat_tokenizer(PICKY)
    with pytest.raises(ReadError, match=f'chats.jsonl, line 3: .*{cause}.*on_error="skip"'):
        records_of(tmp_path, chats).tokenize_chat("messages", tokenizer).head()
    rest = records_of(tmp_path, chats, on_error="skip").tokenize_chat("messages", tokenizer)
    with pytest.warns(UserWarning, match="Skipped .*line 3"):
        assert pa.table(rest)["id"].to_pylist() == [0, 1, 3]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_bad_row_is_traced_through_chunks_parts_and_earlier_steps(tmp_path, name):
    chats = [talk("x" * 200 if n == 290 else "a", "yes") for n in range(300)]
    rows = [{"id": n, "messages": chat} for n, chat in enumerate(chats)]
    path = write_rows(tmp_path / name, rows)
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    parts = read(path).filter(pc.field("id") > 6).split([0.7, 0.3])
    (part,) = (part for part in parts if 290 in pa.table(part)["id"].to_pylist())
    ids = part.tokenize_chat("messages", chat_tokenizer())
    packed = ids.pack(["input_ids", "labels"], 32, split=False, truncate=True)
    with pytest.raises(ReadError, match=f"{name}, line 291: .* no label in its first 32"):
        list(Loader(packed, 8, shuffle=True, num_workers=0))


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | map(attribute='content') | join('<|end|>') }}",
        CHATML.replace("%}<|start|>assistant", "%}The reply: "),
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}",
    ],
)
def test_a_template_whose_turns_cannot_be_proved_is_refused_at_once(tmp_path, template):
    with pytest.raises(ReadError, match=r"can't be proved.*chat_template"):
        records_of(tmp_path, CHATS).tokenize_chat("messages", chat_tokenizer(template))


def test_wrong_arguments_say_what_to_pass(tmp_path):
    records, tokenizer = records_of(tmp_path, CHATS), chat_tokenizer()
    with pytest.raises(TypeError, match="AutoTokenizer"):
        records.tokenize_chat("messages", tokenizer.backend_tokenizer)
    with pytest.raises(ValueError, match='"assistant" or "last"'):
        records.tokenize_chat("messages", tokenizer, train_on="all")
    with pytest.raises(ValueError, match='no column "chat"'):
        records.tokenize_chat("chat", tokenizer).head()


def test_a_state_and_a_cache_know_the_template(tmp_path):
    records = records_of(tmp_path, CHATS)
    one, other = (
        records.tokenize_chat("messages", chat_tokenizer(template))
        for template in (CHATML, CHATML.replace("<|end|>", "</s>"))
    )
    with pytest.raises(ValueError, match="another loader"):
        Loader(other, 2).load_state_dict(Loader(one, 2).state_dict())
    for chats in one, other:
        assert pa.table(chats.cache(tmp_path / "cache")).to_pylist() == pa.table(chats).to_pylist()
