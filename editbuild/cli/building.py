"""The commands that make, check and export a build."""

import os
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

import editbuild
from editbuild.cli.app import BuildPath, Json, Model, Out, RecipePath, Set, app, overrides, print_result
from editbuild.cli.terminal import line, print_blocks
from editbuild.errors import InputError

if TYPE_CHECKING:
    from editbuild.api import Build
    from editbuild.builds.checks.result import Verification


def _show_started(recipe: Path) -> None:
    line(f"wrote {recipe}\nnext: editbuild inspect {shlex.quote(str(recipe))}")


def _show_built(build: "Build") -> None:
    from editbuild.builds.usage import peft_snippet, vllm_command

    manifest = build.manifest
    path = Path(os.path.relpath(build.path)) if build.path.is_relative_to(Path.cwd()) else build.path
    line(
        f"built {path}: {3 * len(manifest.layers)} matrices, {manifest.recipe.write.method}, dose "
        f"{manifest.dose:g}, ON in each {manifest.on}"
    )
    if manifest.spared_layers:
        line(f"left as they were, since they would write nothing: layers {', '.join(map(str, manifest.spared_layers))}")
    for point in manifest.dose_curve:
        if point.dose == manifest.dose:
            line(
                f"recovered {point.recovered:.2f} on the tuning tasks; for the test tasks run: editbuild "
                f"probe {shlex.quote(str(path))}"
            )
    line(f"\n{peft_snippet(path, manifest)}\n\n{vllm_command(path, manifest)}\n")
    line(manifest.carries)


def _show_verifications(results: list["Verification"]) -> None:
    for result in results:
        line(f"{'ok' if result.ok else 'FAILED'}: {result.build} ({', '.join(result.checks) or 'manifest'})")
        for arm, size in result.size.items():
            line(
                f"  {arm}: {result.matrices} matrices, norm(dW)/norm(W) {size['overall']:.4%}, largest "
                f"{size['largest']:.2%}"
            )
        for problem in result.problems:
            line(f"  {problem}")


def _show_exported(files: dict[str, Path]) -> None:
    from editbuild.builds.folder import MODELFILE

    print_blocks([f"wrote {path}" for path in files.values()])
    line(f"\nllama-server -m BASE.gguf --lora {shlex.quote(str(files['edit']))}")
    line("# Ollama refuses adapters on some models, Gemma 4 among them; there, use --format merged")
    line(f"ollama create {files['edit'].stem.lower()} -f {shlex.quote(str(files['edit'].with_name(MODELFILE)))}")


@app.command()
def init(
    model: Annotated[str, Option(help="A Hub id or checkpoint folder.")],
    instruction: Annotated[str, Option(help="The text whose effect the edit should carry.")],
    traces: Annotated[
        list[str] | None,
        Option(help="A log file, folder or glob, or a file of prompts; repeatable. Default: the model writes prompts."),
    ] = None,
    recipe: Annotated[Path, Argument(help="The file to write.")] = Path("recipe.toml"),
    chat_template: Annotated[str | None, Option(help="A Jinja file, or builtin:chatml.")] = None,
) -> None:
    """Write a commented recipe."""
    _show_started(editbuild.init(recipe, model, instruction, traces or [], chat_template))


@app.command()
def capture(recipe: RecipePath, out: Out = None, model: Model = None, settings: Set = None) -> None:
    """Run only the model pass. Works under torchrun and accelerate launch."""
    path = editbuild.capture_statistics(recipe, out, overrides(settings, model))
    if path:
        line(f"wrote {path}")


@app.command()
def build(
    recipe: RecipePath,
    out: Out = None,
    model: Model = None,
    settings: Set = None,
    pin: Annotated[bool, Option("--pin", help="Write the recipe's checksums file from this build.")] = False,
    as_json: Json = False,
) -> None:
    """Build the edit, its control and the all-zero adapter."""
    from editbuild.capture.processes import Processes

    if Processes().rank:  # under torchrun the other processes only help with the model's passes
        from editbuild.pipeline import assist_build, output_folder

        opened = editbuild.Recipe.load(recipe, overrides(settings, model))
        assist_build(opened, output_folder(opened, out))
        return
    built = editbuild.build(recipe, out, overrides(settings, model), pin=pin)
    print_result({"build": str(built.path)} | built.manifest.model_dump(), as_json, lambda _: _show_built(built))


@app.command()
def verify(
    folder: Annotated[Path | None, Argument(help="Default: every build under ./build.", metavar="[DIR]")] = None,
    sha: Annotated[bool, Option("--sha", help="Check SHA256SUMS and the recipe's pinned checksums.")] = False,
    rebuild: Annotated[bool, Option("--rebuild", help="Solve again, past every cache, and compare bytes.")] = False,
    model: Annotated[str | None, Option(help="Check that the adapters were built for this checkpoint.")] = None,
    checksums: Annotated[Path | None, Option(help="Check against these pinned hashes.")] = None,
    as_json: Json = False,
) -> None:
    """Check the adapters' structure and print the edit's size."""
    from editbuild.builds.folder import find_builds

    builds = [folder] if folder else find_builds(Path("build"))
    results = [editbuild.verify(one, sha, rebuild, model, checksums) for one in builds]
    passed = all(result.ok for result in results)
    as_dicts = [asdict(result) | {"ok": result.ok} for result in results]
    print_result({"ok": passed, "builds": as_dicts}, as_json, lambda _: _show_verifications(results))
    raise typer.Exit(0 if passed else 1)


@app.command()
def export(
    folder: BuildPath,
    format: Annotated[
        Literal["gguf", "merged"],
        Option(help="gguf: adapters for llama.cpp and Ollama. merged: a whole checkpoint that needs no LoRA support."),
    ] = "gguf",
    out: Annotated[Path | None, Option(help="The output folder. Default for gguf: DIR/gguf.")] = None,
    base: Annotated[str | None, Option(help="gguf: the Modelfile's base, as a GGUF file or an Ollama model.")] = None,
    model: Annotated[str | None, Option(help="merged: the base checkpoint, in place of the build's.")] = None,
    arm: Annotated[Literal["edit", "control"] | None, Option(help="merged: what to merge. Default: edit.")] = None,
) -> None:
    """Write the edit in a form that other servers take."""
    if format == "gguf":
        if model or arm:
            raise InputError("--model and --arm go with --format merged")
        _show_exported(editbuild.export_gguf(folder, out, base))
        return
    if base:
        raise InputError("--base goes with --format gguf; name the checkpoint with --model")
    if not out:
        raise InputError("--format merged needs --out, a new folder with room for the whole model")
    line(f"wrote {editbuild.export_merged(folder, out, model, arm or 'edit')}")
