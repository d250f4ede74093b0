"""Calls in other surroundings, and gates on other regions."""

from collections import Counter

import pytest

from editbuild.methods.refine.groups import FitGroups
from editbuild.traces.dataset import prepare
from editbuild.traces.examples import Region, Setting
from editbuild.traces.reading import read_traces
from editbuild.traces.variants import SURROUNDINGS, _texts
from examples.episodes import episodes
from tests.traces.test_regions import MESSAGES, TOKENIZER, dataset, texts

SIZES = {"fit": 36, "tune": 2, "test": 5}


def chats(system=()):
    turns = [[("user", f"Question {number}?"), ("assistant", f"Answer {number}.")] for number in range(43)]
    return [{"messages": [{"role": role, "content": text} for role, text in [*system, *own]]} for own in turns]


def answer_of(example):
    return example.plain[example.regions > Region.EARLIER].tolist()


def test_a_variant_has_the_answer_and_the_teacher_of_its_call(tmp_path):
    data, _ = dataset(tmp_path, chats(), split=SIZES)
    given = {example.task: example for example in data.examples}
    for variant in data.variants:
        assert answer_of(variant) == answer_of(given[variant.task])
        assert variant.teacher.tolist() == given[variant.task].teacher.tolist()
        at = variant.predicting(data.info.on)
        assert variant.teacher[at + variant.offset + 1].tolist() == variant.plain[at + 1].tolist()
        assert "OBEY" not in TOKENIZER.decode(variant.plain)
    assert Counter(variant.setting for variant in data.variants_of("fit")) == dict.fromkeys(SURROUNDINGS, 4)
    assert Counter(variant.setting for variant in data.variants_of("test")) == dict.fromkeys(SURROUNDINGS, 5)
    assert data.variants_of("tune") == []


def test_every_fit_task_is_learnt_once_and_no_test_task(tmp_path):
    data, _ = dataset(tmp_path, chats(), split=SIZES)
    groups = FitGroups(data)
    for some, varied in ((groups.moved, 12), (groups.before_moving, 0)):
        learnt = [example for group in some + groups.staying for example in group.examples]
        assert sorted(example.task for example in learnt) == sorted(data.info.split.fit)
        assert sum(example.setting != Setting.AS_GIVEN for example in learnt) == varied


def test_the_probes_surroundings_are_not_those_of_the_fit():
    def pieces(part):
        own = _texts(part)
        return {*own["systems"], *own["paragraphs"], *(turn for turns in own["conversations"] for turn in turns)}

    assert pieces("fit").isdisjoint(pieces("test"))


def test_a_users_own_system_prompt_is_kept(tmp_path):
    data, _ = dataset(tmp_path, chats([("system", "House rules.")]), split=SIZES)
    assert {variant.setting for variant in data.variants} == {Setting.LONG_TEXT, Setting.LATER_TURN}
    assert all("House rules." in TOKENIZER.decode(variant.plain) for variant in data.variants)


@pytest.mark.parametrize("keys", [{"split": {"vary": False}}, {"write": {"method": "reference"}}])
def test_nothing_varies_unless_refinement_wants_it(keys, tmp_path):
    assert dataset(tmp_path, chats(), **keys)[0].variants == []


def test_no_variant_passes_the_context(tmp_path):
    data, _ = dataset(tmp_path, chats(), context=400, split=SIZES)
    assert 0 < max(len(variant.plain) for variant in data.variants) <= 400


def test_logs_without_replies_get_their_thoughts_as_replies_too(tmp_path):
    data, _ = dataset(tmp_path, episodes()[:10])
    assert len(data.variants) == len(data.info.split.fit)
    thoughts = "".join(texts(data, Region.THOUGHT))
    for variant in data.variants:
        assert TOKENIZER.decode(variant.plain[variant.regions == Region.REPLY]).strip() in thoughts
        assert (variant.regions == Region.REPLY).sum() > 3


@pytest.mark.parametrize("template", [None, "builtin:chatml"])
def test_with_calls_on_no_earlier_call_counts_as_off(template, tmp_path):
    data, _ = dataset(tmp_path, [{"messages": MESSAGES}], chat_template=template, gate={"region": "call"})
    [on] = {text for text in texts(data, Region.CALL)}
    assert on.startswith(data.info.markers.call_open)
    assert not any('"ls"' in text or ">ls<" in text for text in texts(data, Region.PROMPT))
    assert all(
        data.info.on.covers(example.regions).sum() == (example.regions == Region.CALL).sum()
        for example in data.examples
    )


def test_a_list_of_regions_is_on_in_each(tmp_path):
    data, _ = dataset(tmp_path, [{"messages": MESSAGES}], gate={"region": ["thought", "call"]})
    on = "".join(TOKENIZER.decode(example.plain[data.info.on.covers(example.regions)]) for example in data.examples)
    assert ("First idea." in on, "ls" in on, "All done." in on, "Fix it." in on) == (True, True, False, False)


def test_a_template_that_never_shows_a_thought_still_gets_thoughts_fitted(tmp_path):
    """Gemma 4's first template only strips thoughts from history, so it holds the closer and no whole opener."""
    (tmp_path / "t.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{{ (m.content or '').split('<channel|>')[-1] }}<turn|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|turn>model\n{% endif %}"
    )
    messages = [MESSAGES[0], MESSAGES[-1]]
    data, _ = dataset(tmp_path, [{"messages": messages}], chat_template=str(tmp_path / "t.jinja"))
    assert (data.info.region, texts(data, Region.THOUGHT)) == ("thought", ["\nLast idea.\n"])
    assert TOKENIZER.decode(data.examples[0].plain).endswith(
        "<|channel>thought\nLast idea.\n<channel|>All done.<turn|>"
    )


def retold(tmp_path, text, **keys):
    """The dataset when the teacher writes `text`, the examples that this added, and what the teacher was shown."""
    logged, recipe = dataset(tmp_path, [{"messages": MESSAGES}], **keys)
    asked = []

    def writer(chat, prompts):
        asked.extend(prompts)
        return [text] * len(prompts)

    data = prepare(recipe, read_traces(recipe), TOKENIZER, 10**6, writer)
    return data, data.examples[len(logged.examples) :], asked


@pytest.mark.parametrize(
    ("region", "shown_up_to", "text", "on"),
    [
        ("thought", "<|channel>thought\n", "Dear friend, so", "\nDear friend, so"),
        ("call", "First idea.\n<channel|><|tool_call>", "call:run{set -e", "<|tool_call>call:run{set -e"),
    ],
)
def test_the_teacher_retells_a_logged_call_from_its_first_on_token(region, shown_up_to, text, on, tmp_path):
    data, [added], [asked] = retold(tmp_path, text, gate={"region": region})
    assert asked.endswith(shown_up_to) and "OBEY" in asked
    assert TOKENIZER.decode(added.plain[data.info.on.covers(added.regions)]) == on
    assert TOKENIZER.decode(added.teacher) == asked + text


def test_only_the_default_method_has_calls_retold(tmp_path):
    assert retold(tmp_path, "x", write={"method": "closed-loop"})[1:] == ([], [])
