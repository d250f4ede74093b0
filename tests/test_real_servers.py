"""Real llama.cpp and vLLM servers on loopback. Run with `make test-serving`."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import editbuild
from editbuild.evaluate.client import Server
from editbuild.models.hub import locate
from examples.trained_gemma import trained_gemma4
from tests import helpers
from tests.gguf_base import write_base

pytestmark = pytest.mark.serving
ARMS = ("edit", "control", "zero")


@pytest.fixture(scope="module", params=["smollm2", "gemma4"])
def case(request, tmp_path_factory, logs):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "smollm2":
        build = editbuild.build(helpers.ROOT / "recipes/spec-audit.toml", folder / "out")
        checkpoint = locate(build.manifest.model.name)
    else:
        checkpoint = trained_gemma4(folder / "model")
        build = editbuild.build(
            helpers.write_recipe(folder, checkpoint, logs, write__method="closed-loop", write__dose=1), folder / "out"
        )
    dataset, model = helpers.statistics_of(build).dataset, helpers.load_model(checkpoint)
    example = dataset.part("test")[0]
    prompts = [
        example.plain[: at + 1].tolist() for at in np.flatnonzero(dataset.info.on.covers(example.regions))[2:40:8]
    ]
    with torch.no_grad():
        expected = {
            arm: [adapted(helpers.as_ids(prompt)).logits[0, -1].log_softmax(-1) for prompt in prompts]
            for arm in ARMS
            for adapted in [helpers.with_adapter(model, build.path / arm)]
        }
    return SimpleNamespace(
        build=build, checkpoint=checkpoint, model=model, prompts=prompts, expected=expected, folder=folder
    )


@contextmanager
def serving(variable, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*shlex.split(os.environ[variable]), *map(str, arguments), "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL)
    try:
        for _ in range(1800):
            assert process.poll() is None, "the server stopped"
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                    break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def check_against_peft(case, top_log_probs, tolerance):
    def largest_error(arm, reference):
        served = (top_log_probs(arm, prompt) for prompt in case.prompts)
        return max(
            abs(value - float(row[token]))
            for top, row in zip(served, case.expected[reference])
            for token, value in top.items()
        )

    errors, effect = [largest_error(arm, arm) for arm in ARMS], largest_error("edit", "zero")
    summary = f"largest log-prob error {max(errors):.1e}; the edit's own effect {effect:.2f}"
    print(f"\n{summary}", file=sys.__stdout__)
    assert max(errors) < tolerance < effect / 10


def test_llama_cpp_matches_peft(case):
    adapters = [word for path in editbuild.export_gguf(case.build).values() for word in ("--lora", path)]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 2048, "--chat-template", "chatml"]
    with serving("LLAMA_SERVER", "-m", write_base(case.model, case.folder / "base.gguf"), *exact, *adapters) as url:

        def top_log_probs(arm, prompt):
            scales = [{"id": number, "scale": float(name == arm)} for number, name in enumerate(ARMS)]
            body = {
                "prompt": prompt,
                "n_predict": 1,
                "n_probs": 10,
                "temperature": 0,
                "cache_prompt": False,
                "lora": scales,
            }
            answer = httpx.post(f"{url}/completion", json=body, timeout=120).json()
            return {entry["id"]: entry["logprob"] for entry in answer["completion_probabilities"][0]["top_logprobs"]}

        check_against_peft(case, top_log_probs, 2e-2)  # its CPU GELU is a float16 table


def test_vllm_matches_peft_and_a_wrong_prefix_is_inactive(case, cli):
    build, names = case.build.path, {arm: case.build.manifest.served_name(arm) for arm in ARMS}
    options = ["--dtype", "float32", "--enable-lora", "--max-loras", 3, "--language-model-only"]
    with serving(
        "VLLM_SERVE", case.checkpoint, *options, "--lora-modules", *(f"{names[arm]}={build / arm}" for arm in ARMS)
    ) as url:
        server = Server(url, 120)
        check_against_peft(
            case,
            lambda arm, prompt: server.next_token(names[arm], prompt),
            1e-3,
        )
        live = cli("probe", build, "--server", url, "--points", 8)
        assert live.code == 0, live.err

    wrong = case.folder / "wrong"
    wrong.mkdir()
    (wrong / "adapter_config.json").write_bytes((build / "edit/adapter_config.json").read_bytes())
    tensors = load_file(build / "edit/adapter_model.safetensors")
    save_file(
        {key.replace("model.model.", "model.wrong."): value for key, value in tensors.items()},
        wrong / "adapter_model.safetensors",
    )
    modules = [f"{names[arm]}={wrong if arm == 'edit' else build / arm}" for arm in ARMS]
    with serving("VLLM_SERVE", case.checkpoint, *options, "--lora-modules", *modules) as url:
        inactive = cli("probe", build, "--server", url, "--points", 8)
    assert (inactive.code, names["edit"] in inactive.err, names["control"] in inactive.err) == (1, True, False)
