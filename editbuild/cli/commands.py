"""Each command is a thin call to a function of the Python API."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import editbuild
from editbuild.cli import show
from editbuild.errors import CheckFailed, InputError

app = typer.Typer(
    help="Turn a prompt instruction into a gated rank-1 LoRA adapter, and check that it works.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
RecipePath = Annotated[Path, Argument(help="A TOML recipe.", metavar="RECIPE")]
BuildPath = Annotated[Path, Argument(help="A build folder.", metavar="DIR")]
Out = Annotated[Path | None, Option(help="The output folder. Default: build/<recipe name>.")]
Model = Annotated[str | None, Option(help="A checkpoint folder or Hub id, in place of the recipe's.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key; repeatable.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _overrides(settings: list[str] | None, model: str | None) -> dict[str, Any]:
    from editbuild.settings import model_override, parse_override

    return dict(map(parse_override, settings or [])) | (model_override(model) if model else {})


def _print(result: Any, as_json: bool, printer: Callable[[Any], None]) -> None:
    print(json.dumps(result, indent=1)) if as_json else printer(result)


@app.command()
def init(
    model: Annotated[str, Option(help="A Hub id or checkpoint folder.")],
    instruction: Annotated[str, Option(help="The text whose effect the edit should carry.")],
    traces: Annotated[list[str], Option(help="A log file, folder or glob, or a file of prompts; repeatable.")],
    recipe: Annotated[Path, Argument(help="The file to write.")] = Path("recipe.toml"),
    chat_template: Annotated[str | None, Option(help="A Jinja file, or builtin:chatml.")] = None,
) -> None:
    """Write a commented recipe."""
    show.started(editbuild.init(recipe, model, instruction, traces, chat_template))


@app.command()
def inspect(recipe: RecipePath, model: Model = None, settings: Set = None, as_json: Json = False) -> None:
    """Show the split, the regions and the cost, without loading weights."""
    _print(editbuild.inspect(recipe, _overrides(settings, model)), as_json, show.inspection)


@app.command()
def capture(recipe: RecipePath, out: Out = None, model: Model = None, settings: Set = None) -> None:
    """Run only the model pass. Works under torchrun and accelerate launch."""
    if path := editbuild.capture_statistics(recipe, out, _overrides(settings, model)):
        show.line(f"wrote {path}")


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

    if Processes().rank:  # under torchrun the other processes only help to capture
        if not editbuild.Recipe.load(recipe, _overrides(settings, model)).statistics:
            editbuild.capture_statistics(recipe, out, _overrides(settings, model))
        return
    built = editbuild.build(recipe, out, _overrides(settings, model), pin=pin)
    _print({"build": str(built.path)} | built.manifest.model_dump(), as_json, lambda _: show.built(built))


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
    from editbuild.adapters.folder import find_builds

    results = [
        editbuild.verify(one, sha, rebuild, model, checksums)
        for one in ([folder] if folder else find_builds(Path("build")))
    ]
    passed = all(result.ok for result in results)
    _print({"ok": passed, "builds": [asdict(r) | {"ok": r.ok} for r in results]}, as_json, show.verification)
    raise typer.Exit(0 if passed else 1)


@app.command()
def probe(
    folder: BuildPath,
    server: Annotated[str | None, Option(help="URL of a running vLLM. Its key is read from VLLM_API_KEY.")] = None,
    model: Model = None,
    dtype: Annotated[Literal["float32", "bfloat16"], Option(help="Precision of a local probe.")] = "float32",
    concurrency: Annotated[int, Option(min=1, max=64, help="Requests in flight.")] = 4,
    timeout: Annotated[float, Option(min=0.01, help="Seconds to wait for each request.")] = 120,
    points: Annotated[int, Option(min=8, help="Decision points of each kind to send to the server.")] = 32,
    as_json: Json = False,
) -> None:
    """Measure the edit on held-out tasks, locally or as served."""
    if server is None:
        result = editbuild.probe(folder, model, dtype=dtype)
        _print(result, as_json, show.probe)
        raise typer.Exit(1 if result["verdict"] == "harms the syntax" else 0)
    result = editbuild.probe_server(folder, server, concurrency, timeout, points)
    _print(result, as_json, show.served)
    if not result["live"]:
        inactive = [result["names"][arm] for arm in ("edit", "control") if not result[arm]["active"]]
        raise CheckFailed(
            f"inactive on the server, no further from the zero adapter than its own noise: {', '.join(inactive)}"
        )


@app.command("try")
def try_(
    folder: BuildPath,
    prompt: Annotated[str | None, Argument(help="One prompt.")] = None,
    prompts: Annotated[Path | None, Option(help="A file of prompts, or of logs whose first calls are used.")] = None,
    check: Annotated[str | None, Option(help="A regex that a passing answer contains.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 96,
    temperature: Annotated[float, Option(min=0, help="0 is greedy; sampling is seeded.")] = 0.0,
    model: Model = None,
    as_json: Json = False,
) -> None:
    """Generate side by side: plain, prompted, edit and control."""
    if (prompt is None) == (prompts is None):
        raise InputError("give either one PROMPT or --prompts FILE")
    _print(
        editbuild.try_prompts(folder, prompts or str(prompt), check, max_tokens, temperature, model),
        as_json,
        show.answers,
    )


@app.command()
def export(
    folder: BuildPath,
    format: Annotated[Literal["gguf"], Option(help="gguf is llama.cpp's format.")] = "gguf",
    out: Annotated[Path | None, Option(help="The output folder. Default: DIR/gguf.")] = None,
) -> None:
    """Write the adapters for llama.cpp."""
    show.exported(editbuild.export_gguf(folder, out))


@app.command()
def compare(
    edit: Annotated[str, Option(help="The edit's results. FILE#trial=0 selects one run of a file.")],
    reference: Annotated[list[str], Option(help="Results through the zero adapter; repeatable.")],
    control: Annotated[str | None, Option(help="The control's results.")] = None,
    build: Annotated[
        Path | None, Option(help="A build: its recipe gives the plan, its report gets the result.")
    ] = None,
    recipe: Annotated[Path | None, Option(help="A recipe whose [compare] table is the plan.")] = None,
    column: Annotated[str | None, Option(help="The column that holds the outcome.")] = None,
    pass_at: Annotated[float | None, Option(help="Gain from which the edit passes. Default: 3.")] = None,
    harmful_at: Annotated[float | None, Option(help="Gain at which it is harmful. Default: -6.")] = None,
    predicted: Annotated[tuple[float, float] | None, Option(metavar="LOW HIGH", help="The predicted gain.")] = None,
    control_within: Annotated[float | None, Option(help="Falsifier: the control is this close to the edit.")] = None,
    must_fall: Annotated[list[str] | None, Option(help="Falsifier: this category does not fall; repeatable.")] = None,
    max_rise: Annotated[float | None, Option(help="Falsifier: another category rises by more.")] = None,
    max_unpaired: Annotated[float | None, Option(help="Falsifier: this share of answers is unpaired.")] = None,
    unpaired_rate: Annotated[
        float | None, Option(min=0, max=1, help="The measured share. Default: from `try`.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Judge paired task results by a fixed rule."""
    options = locals()
    from editbuild.adapters.manifest import read_manifest
    from editbuild.settings import validated

    stated = editbuild.Recipe.load(recipe) if recipe else read_manifest(build).recipe if build else None
    given = {key: options[key] for key in editbuild.Plan.model_fields if options[key] is not None}
    given |= {"predicted": list(predicted)} if predicted else {}
    plan = validated(editbuild.Plan, (stated.compare.model_dump() if stated else {}) | given, "options")
    _print(editbuild.compare(edit, reference, control, plan, build, column, unpaired_rate), as_json, show.comparison)


@app.command()
def survey(
    recipe: RecipePath, out: Out = None, model: Model = None, settings: Set = None, as_json: Json = False
) -> None:
    """Score a frozen grid of suppression operators, and propose one."""
    _print(editbuild.run_survey(recipe, out, _overrides(settings, model)), as_json, show.survey)
