"""The decision measure and the verdict, on distributions that are written out here."""

import numpy as np
import pytest
import torch

from editbuild.scoring.answers import answers_in, count_decisions, stored_next
from editbuild.scoring.decisions import read_choices
from editbuild.scoring.judge import Batch
from editbuild.scoring.verdict import closing_line, is_worse_than_none, judge_decisions
from editbuild.traces.examples import Example, Region
from tests import helpers

VOCABULARY, END, PTO, STATUS, CHAT = 200, 1, 2, 3, 4


def distribution(chances):
    """The named tokens' probabilities, with the rest spread evenly."""
    row = torch.full((VOCABULARY,), (1 - sum(chances.values())) / (VOCABULARY - len(chances)))
    for token, chance in chances.items():
        row[token] = chance
    return row.log()


def scored(*calls, region=Region.REPLY, group=1):
    """Each call is (prompt, steps), each step is (stored token, teacher, plain, edit), and `group` prompts a task."""
    examples, rows = [], []
    for prompt, steps in calls:
        tokens = np.array([0, 100 + prompt, *(step[0] for step in steps)], np.int32)
        regions = np.array([Region.PROMPT, *np.broadcast_to(region, len(steps)), Region.SYNTAX], np.uint8)
        starts = (np.arange(len(tokens)) == 1).astype(np.uint8)
        examples.append(Example(f"t{prompt // group}", tokens, tokens, regions, 0 * starts, starts))
        after_the_end = ({PTO: 0.99}, {CHAT: 0.99}, {CHAT: 0.99})
        rows += [*(step[1:] for step in steps), after_the_end]
    batch = Batch(examples)
    teacher, plain, edit = (torch.stack([distribution(row[arm]) for row in rows]) for arm in range(3))
    return count_decisions(answers_in(batch, read_choices(teacher, plain, edit, stored_next(batch))), helpers.ON_REPLY)


def label(first=PTO, second=STATUS, teacher_first=0.9):
    """`pto` `_status`. The plain model guesses the ending once it has seen the beginning."""
    return [
        (PTO, {PTO: teacher_first}, {CHAT: 0.9}, {first: 0.9}),
        (STATUS, {STATUS: 0.8, END: 0.15}, {STATUS: 0.6}, {second: 0.9}),
        (END, {END: 0.99}, {CHAT: 0.9}, {END: 0.9}),
    ]


UNCHANGED = [(CHAT, {CHAT: 0.9}, {CHAT: 0.9}, {CHAT: 0.9})]


def test_a_label_that_is_wrong_only_in_a_late_token_is_a_miss():
    figures = scored((0, label()), (1, label(second=END)))
    assert (figures["whole"]["hits"], figures["whole"]["total"]) == (1, 2)
    assert figures["kept"]["hits"] == 4


def test_a_label_that_an_unsure_teacher_rejects_is_a_miss():
    assert scored((0, label(first=CHAT, teacher_first=0.4)))["whole"]["share"] == 0


def test_free_wording_is_no_miss():
    poem = [
        (PTO, {PTO: 0.9}, {CHAT: 0.9}, {PTO: 0.9}),
        (10, {10: 0.08, 11: 0.05}, {CHAT: 0.5}, {11: 0.3}),
        (12, {12: 0.6}, {12: 0.4}, {13: 0.4}),
    ]
    assert scored((0, poem))["whole"]["share"] == 1


@pytest.mark.parametrize(("picked", "carried"), [(11, 1), (CHAT, 0)])
def test_a_style_without_one_right_word_still_holds_a_decision(picked, carried):
    figures = scored((0, [(10, {10: 0.3, 11: 0.2}, {CHAT: 0.5}, {picked: 0.3})]))
    assert (figures["changed"]["share"], figures["carried"]["share"]) == (1, carried)


FREE_WORDS = [(10, {10: 0.3, 11: 0.2}, {10: 0.3, 11: 0.2}, {11: 0.3})] * 6


def choice(teacher, kept):
    """A caused decision."""
    return [(PTO, {PTO: teacher}, {CHAT: 0.9}, {PTO if kept else CHAT: 0.9})]


@pytest.mark.parametrize(
    ("steps", "carried"),
    [
        (choice(0.9, True) + FREE_WORDS + choice(0.6, False), True),
        (choice(0.9, True) + choice(0.6, False), False),
        (choice(0.9, True) * 3 + FREE_WORDS + choice(0.95, False), False),
        (choice(0.6, False) + FREE_WORDS + choice(0.9, True) * 3, False),
        (choice(0.9, True) + FREE_WORDS + choice(0.6, False) * 3, False),
        (choice(0.9, True) * 3 + FREE_WORDS * 25 + choice(0.95, False), True),
    ],
    ids=["another word", "a label", "a fact", "a label explained", "the style fades", "a slip in a long thought"],
)
def test_which_misses_spoil_an_answer(steps, carried):
    figures = scored((0, steps))
    assert (figures["carried"]["share"], figures["whole"]["share"]) == (carried, 0)


def test_a_label_after_a_free_thought_must_be_exact():
    steps = choice(0.9, True) * 3 + FREE_WORDS + label(second=END)
    assert scored((0, steps))["carried"]["share"] == 1
    assert scored((0, steps), region=[Region.THOUGHT] * 9 + [Region.REPLY] * 3)["carried"]["share"] == 0


def test_a_decision_is_the_teachers_choice_and_not_the_stored_token():
    follows_the_teacher = [(CHAT, {PTO: 0.9}, {CHAT: 0.9}, {PTO: 0.9})]
    follows_the_log = [(CHAT, {PTO: 0.9}, {CHAT: 0.9}, {CHAT: 0.9})]
    assert [scored((0, steps))["whole"]["share"] for steps in (follows_the_teacher, follows_the_log)] == [1, 0]


def test_of_two_completions_the_teachers_is_scored():
    plain_wrote = [(CHAT, *label()[0][1:]), (CHAT, {END: 0.9}, {CHAT: 0.9}, {CHAT: 0.9})]
    for calls in ([plain_wrote, label()], [label(), plain_wrote]):
        figures = scored(*((0, steps) for steps in calls))
        assert (figures["whole"]["hits"], figures["whole"]["total"], figures["teacher_like"]["share"]) == (1, 1, 1)


def test_answers_that_the_instruction_leaves_alone_count_only_when_broken():
    broken = [(CHAT, {CHAT: 0.9}, {CHAT: 0.9}, {PTO: 0.9})]
    figures = scored((0, label()), (1, UNCHANGED), (2, broken))
    assert (figures["changed"]["hits"], figures["whole"]["hits"], figures["whole"]["total"]) == (1, 1, 2)


@pytest.mark.parametrize(
    ("right", "wrong", "unchanged", "expected"),
    [
        (30, 2, 0, "works"),
        (25, 7, 0, "partial"),
        (4, 28, 0, "fails"),
        (3, 5, 24, "too little to carry"),
        (12, 0, 36, "works"),
        (0, 0, 32, "too little to carry"),
        (6, 0, 0, "unproven"),
        (1, 1, 0, "unproven"),
        (0, 3, 0, "fails"),
    ],
)
def test_verdicts(right, wrong, unchanged, expected):
    answers = [label()] * right + [label(second=END)] * wrong + [UNCHANGED] * unchanged
    assert judge_decisions(scored(*enumerate(answers)))["verdict"] == expected


def test_a_rule_about_tool_calls_fails_and_says_why():
    figures = scored(*enumerate([label(first=CHAT)] * 10), region=Region.CALL)
    judged = judge_decisions(figures)
    assert judged["verdict"] == "fails"
    assert 'gate.region = "call"' in judged["next_step"]
    assert 'gate.region = "call"' in closing_line(figures)


@pytest.mark.parametrize(
    ("in_reply", "in_call", "expected"),
    [(True, False, ["reply", "call"]), (False, True, None), (True, True, None)],
    ids=["missed outside", "missed inside", "all kept"],
)
def test_a_wider_region_is_named_only_for_misses_outside_the_gate(in_reply, in_call, expected):
    steps = choice(0.9, in_reply) + choice(0.9, in_call)
    assert scored((0, steps), region=[Region.REPLY, Region.CALL])["better_region"] == expected


@pytest.mark.parametrize(
    ("recovered", "interval", "added_kl", "expected"),
    [(-10.8, [-40, 20], 0.4, True), (-0.2, [-0.3, -0.1], 0.1, True), (-0.2, None, 0.1, False), (-9, None, 1e-6, False)],
)
def test_worse_than_none(recovered, interval, added_kl, expected):
    assert is_worse_than_none(recovered, interval, added_kl) == expected


def test_the_line_that_ends_a_build_says_how_much_it_carries():
    line = closing_line(scored(*enumerate([label()] * 12 + [label(second=END)] * 12)))
    assert line.startswith("carries only part of the instruction")
    assert "12 of 24 tuning answers" in line
    assert "editbuild probe" in closing_line(None)


def test_many_calls_of_two_tasks_prove_nothing():
    figures = scored(*enumerate([label()] * 40), group=20)
    assert (figures["carried"]["hits"], judge_decisions(figures)["verdict"]) == (40, "unproven")


def test_long_answers_that_start_right_are_partial():
    late_slips = choice(0.9, True) * 5 + FREE_WORDS + choice(0.95, False)
    assert judge_decisions(scored(*enumerate([late_slips] * 10)))["verdict"] == "partial"


def test_logs_that_the_teacher_would_not_have_written_prove_nothing():
    logged = [(CHAT, {PTO: 0.9}, {CHAT: 0.9}, {PTO: 0.9})]
    judged = judge_decisions(scored(*enumerate([logged] * 30)))
    assert (judged["verdict"], "editbuild try" in judged["next_step"]) == ("unproven", True)


@pytest.mark.parametrize(("picked", "carried"), [(PTO, 1), (END, 1), (CHAT, 0)], ids=["the same", "another", "the old"])
def test_an_unsure_teachers_opening_is_missed_by_falling_back_on_the_plain_one(picked, carried):
    opening = [(PTO, {PTO: 0.4, END: 0.2, CHAT: 0.2}, {CHAT: 0.9, PTO: 0.001, END: 0.001}, {picked: 0.9})]
    assert scored((0, opening + FREE_WORDS + choice(0.9, True) * 3))["carried"]["share"] == carried
