"""The subjects that several benchmarks share."""

from benchmarks import common
from benchmarks.instructions import CHAT
from benchmarks.subjects import Subject, Test, as_traces

TASK_ANSWER_TOKENS = {"travel": 12, "work": 12, "ratings": 32, "facts": 64}  # enough for the longest right answer
CHAT_SPLIT = {"fit": 64, "tune": 12, "test": 32}
CHAT_ANSWER_TOKENS, CHAT_TEST_ROWS = 64, 48


def task(name: str, with_traces: bool = True) -> Subject:
    """A system prompt with content, on the 1.7B."""
    folder = common.data() / "tasks" / name
    instruction = (folder / "instruction.txt").read_text().strip()
    keys = {"model": common.LARGE, "instruction": instruction, "placement": "system"}
    test = Test(common.read_jsonl(folder / "test.jsonl"), TASK_ANSWER_TOKENS[name])
    if with_traces:
        return Subject(name, keys | {"traces": [str(folder / "prompts.txt")]}, test)
    return Subject(f"{name}-no-traces", keys, test)


def chat_prompts() -> tuple[list[str], list[str]]:
    """For building, and for free generation. Defaults were chosen on the self-instruct seed tasks, so not those."""
    records = common.read_jsonl(common.data() / "prompts/self_instruct_user_oriented.jsonl")
    prompts = [f"{record['instruction']}\n\n{record['instances'][0]['input']}".strip() for record in records]
    prompts.sort(key=len)
    size = sum(CHAT_SPLIT.values())
    return prompts[:size], prompts[size : size + CHAT_TEST_ROWS]


def chat(name: str, instruction: str, check: object) -> Subject:
    """On the 135M."""
    to_build, to_test = chat_prompts()
    keys = {"model": common.SMALL, "instruction": instruction, "traces": as_traces(to_build)}
    sizes = {f"split.{part}": size for part, size in CHAT_SPLIT.items()}
    return Subject(name, keys | sizes, Test(to_test, CHAT_ANSWER_TOKENS, check))


def style(name: str) -> Subject:
    return chat(name, *CHAT[name])


def real_agent() -> Subject:
    """The opening call of real episodes, as logged, under an instruction that the 135M follows."""
    records = common.shortened_episodes(calls=1, task=400, thought=200)
    for record in records:
        _, request, call = record["messages"]
        request["content"] = request["content"].splitlines()[2]  # the title; given more, this model only echoes it
        call["content"] = call.pop("reasoning_content", None) or call["content"]  # it thinks aloud, or not at all
    instruction, check = CHAT["letter"]
    keys = {"model": common.SMALL, "instruction": instruction, "chat_template": "builtin:chatml"}
    keys |= {"split.fit": 20, "split.tune": 4, "split.test": 14, "traces": as_traces(records[:38])}
    asked = [{"messages": record["messages"][:2], "tools": record["tools"]} for record in records[38:]]
    return Subject("agent", keys, Test(asked, 24, check))
