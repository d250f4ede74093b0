"""Damaged input gets a one-line error, never another exception, within a cap on memory and processor time."""

import gzip
import json
import resource
import shutil
import signal
from contextlib import contextmanager

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import editbuild
from editbuild import CheckFailed, InputError, Recipe, solving
from editbuild.capture.inputs import capture_inputs
from editbuild.capture.statistics import Statistics
from editbuild.evaluate.report import write_report
from editbuild.evaluate.results import read_runs
from editbuild.traces.dataset import prepare
from editbuild.traces.reading import read_traces
from editbuild.tune.scoring import batches
from tests.helpers import ROOT, snapshot, write_recipe
from tests.test_formats import CHAT, SAME_EPISODE
from tests.test_regions import TOKENIZER

fuzz = settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
ODD = st.sampled_from([None, True, -1, 0, 10**30, 1.5, "", "x", "../x", "\0", [], [[]], [None], ["x"], {}, {"x": {}}])
RECORDS = [
    *SAME_EPISODE.values(),
    {
        "conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": '{"name": "f"}'}],
        "tools": "[]",
    },
    {"trajectory": [], "history": CHAT},
    {
        "trajectory_format": "mini-swe-agent-1",
        "messages": [CHAT[0], CHAT[3] | {"extra": {"response": {"choices": [{"message": CHAT[3]}]}}}],
    },
    {"request": {"messages": CHAT[:1], "tools": [{"name": "f"}]}, "response": {"choices": [{"message": CHAT[1]}]}},
    {"instruction": "a", "instances": [{"input": "b"}]},
]


@st.composite
def mutated(draw, value):
    """One part, at any depth, is replaced or removed."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 7)) == 7:
        return draw(ODD)
    changed = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 7)) == 7:
        del changed[key]
    else:
        changed[key] = draw(mutated(value[key]))
    return changed


@st.composite
def spliced(draw, content):
    at = draw(st.integers(0, len(content)))
    return content[:at] + draw(st.binary(max_size=3)) + content[at + draw(st.integers(0, 9)) :]


@contextmanager
def capped(more_bytes=2**31, seconds=60):
    def hung(*_):
        pytest.fail("past the cap on processor time")

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, hung)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + more_bytes, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_the_caps_bite():
    with pytest.raises(MemoryError), capped():
        bytearray(2**32)
    with pytest.raises(pytest.fail.Exception), capped(seconds=0.01):
        while True:
            pass


def succeeds_or_explains(action):
    try:
        with capped():
            action()
    except (InputError, CheckFailed) as error:
        assert 10 < len(str(error)) < 1000


@fuzz
@given(spliced((ROOT / "recipes/spec-audit-gemma4-31b.toml").read_bytes()))
def test_recipes(tmp_path, content):
    (tmp_path / "r.toml").write_bytes(content)
    succeeds_or_explains(lambda: Recipe.load(tmp_path / "r.toml"))


@settings(fuzz, max_examples=5 * fuzz.max_examples)
@given(mutated(Recipe.load(ROOT / "recipes/spec-audit.toml").model_dump(exclude_none=True)))
def test_recipe_values(values):
    succeeds_or_explains(lambda: capture_inputs(Recipe._parse(as_table(values), None, ROOT / "recipes/r.toml")))


def as_table(value):
    return value if isinstance(value, dict) else {"model": value}


@settings(fuzz, max_examples=10 * fuzz.max_examples)
@given(st.sampled_from(RECORDS).flatmap(mutated))
def test_traces(tmp_path, record):
    (tmp_path / "t.jsonl").write_text(json.dumps(record))
    recipe = Recipe(model="m", instruction="i", traces=[str(tmp_path / "t.jsonl")])
    succeeds_or_explains(lambda: prepare(recipe, read_traces(recipe), TOKENIZER, 1000))


@fuzz
@given(
    st.sampled_from(
        [{"a": {"resolved": True}}, [{"id": 1, "trial": 0, "passed": 1}], {"resolved_ids": ["a"], "error_ids": ["b"]}]
    ).flatmap(mutated),
    spliced(b'task_id,trial,reward\n"a",0,1.0\nb,1,0\n'),
)
def test_results(tmp_path, record, table):
    for name, content in (("r.json", json.dumps(record).encode()), ("r.csv", table)):
        (tmp_path / name).write_bytes(content)
        succeeds_or_explains(lambda name=name: read_runs(tmp_path / name))


@fuzz
@given(st.data())
def test_manifests(_built, built, data):
    original = json.loads((_built / "manifest.json").read_text())
    (built / "manifest.json").write_text(json.dumps(data.draw(mutated(original))))
    with capped():
        assert not editbuild.verify(built, sha=True, rebuild=True).ok
    succeeds_or_explains(lambda: write_report(built))


@pytest.fixture
def evidence(built, tmp_path):
    editbuild.probe(built)
    editbuild.try_prompts(built, ["a", "b"], "a", max_tokens=2)
    (tmp_path / "r.csv").write_text("id,passed\na,1\nb,0\n")
    editbuild.compare(tmp_path / "r.csv", [tmp_path / "r.csv"], build=built)
    return {path: json.loads(path.read_text()) for path in sorted(built.glob("evidence/*.json"))}


@fuzz
@given(st.data())
def test_evidence(built, evidence, tmp_path, data):
    path = data.draw(st.sampled_from(list(evidence)))
    path.write_text(json.dumps(data.draw(mutated(evidence[path]))))
    try:
        succeeds_or_explains(lambda: write_report(built))
        succeeds_or_explains(lambda: editbuild.compare(tmp_path / "r.csv", [tmp_path / "r.csv"], build=built))
    finally:
        path.write_text(json.dumps(evidence[path]))


@fuzz
@given(st.data())
def test_statistics(_built, tmp_path, data):
    source, path = _built / "inputs/statistics.safetensors", tmp_path / "s.safetensors"
    arrays, header = load_file(source), json.loads(safe_open(source, "numpy").metadata()["editbuild"])
    if data.draw(st.booleans()):
        header = data.draw(mutated(header))
    else:
        name = data.draw(st.sampled_from(sorted(arrays)))
        arrays[name] = data.draw(
            st.sampled_from([arrays[name][:-1], arrays[name] * 0, ~arrays[name].view("u1"), arrays[name][::-1].copy()])
        )
    save_file(arrays, path, {"editbuild": json.dumps(header)})

    def solve():
        statistics, recipe = Statistics(path), Recipe(model="m", instruction="i", traces=["t"])
        batches(statistics.dataset.sequences, prompt_positions=4)
        solving.write_adapters(
            tmp_path, statistics, solving.reference(statistics, recipe, solving.fit_gates(statistics), 1), 0
        )

    succeeds_or_explains(solve)


@pytest.mark.parametrize("content", [b"", b"\x80\x04pickle", b"\xff" * 64])
def test_a_file_that_is_not_statistics_exits_2_with_one_line(content, tmp_path, cli):
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "recipes/data/spec-audit.statistics.safetensors").write_bytes(content)
    result = cli("build", "recipes/spec-audit.toml")
    assert (result.code, result.err.count("\n"), "statistics.safetensors" in result.err) == (2, 1, True)


OVERSIZED = {
    "bomb.jsonl.gz": lambda: gzip.compress(b"a" * 2**24, 1) * 512,
    "bomb.json.gz": lambda: gzip.compress(b" " * 2**24, 1) * 512,
    "deep.json": lambda: b"[" * 10**6,
    "digits.jsonl": lambda: b'{"id": ' + b"9" * 10**6 + b"}",
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_oversized_input_exits_2_and_leaves_the_earlier_build(name, gemma, built, tmp_path, cli):
    (path := tmp_path / name).write_bytes(OVERSIZED[name]())
    before = snapshot(built)
    for arguments in (
        ("build", write_recipe(tmp_path, gemma, path), "--out", built),
        ("build", path, "--out", built),
        ("compare", "--edit", path, "--reference", path, "--build", built),
    ):
        with capped():
            result = cli(*arguments)
        assert (result.code, result.err.count("\n"), name in result.err) == (2, 1, True)
    assert snapshot(built) == before
