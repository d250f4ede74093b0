"""The examples stage: traces to labelled tokens, with the model writing the completions that prompts lack."""

import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from editbuild.capture.inputs import Corpus, Inputs
from editbuild.capture.processes import Processes
from editbuild.errors import InputError
from editbuild.models.info import ModelInfo
from editbuild.recipe.settings import Table, validated
from editbuild.storage.cache import Stored
from editbuild.storage.files import sha256_file
from editbuild.storage.stages import Work, stage
from editbuild.storage.tensors import TensorFile, save_tensors
from editbuild.traces.examples import Dataset, DatasetInfo, Example

if TYPE_CHECKING:
    from editbuild.capture.model import Model

EXAMPLES_FILE = "examples.safetensors"


class ExamplesHeader(Table):
    """Where the examples came from."""

    inputs: Inputs
    model: ModelInfo
    dataset: DatasetInfo


class Examples:
    """A stored file of labelled tokens. A statistics file is one too."""

    kind = "examples"
    schema: type[ExamplesHeader] = ExamplesHeader

    def __init__(self, source: Path | Stored, teacher_states: Sequence[Stored] = ()) -> None:
        self._source = source
        self.teacher_states = teacher_states
        """What the teacher computed while it wrote the completions. See `Teacher`."""
        self.file = TensorFile(source if isinstance(source, Path) else source.path, self.kind)
        self.header = validated(self.schema, self.file.header, self.file.path)

    @cached_property
    def stored(self) -> Stored:
        """The file with its hash."""
        if isinstance(self._source, Stored):
            return self._source
        return Stored(self._source, sha256_file(self._source))

    @property
    def cache_key(self) -> object:
        """The files' content."""
        return [self.stored, *self.teacher_states]

    @cached_property
    def dataset(self) -> Dataset:
        """The examples of all three parts of the split."""
        return Dataset.read(self.header.dataset, self.file)

    def for_tuning(self) -> list[Example]:
        """The tuning tasks' examples, which must hold ON tokens."""
        examples = self.dataset.part("tune")
        if not any(self.dataset.info.on.covers(example.regions).any() for example in examples):
            raise InputError(
                f"too few tasks: split.tune gets no task with ON tokens of the {self.dataset.info.counts.get('tasks')} "
                'read, and write.dose = "auto" and "refine" need one'
            )
        return examples


@stage("examples", version=4)
def label_examples(work: Work, corpus: Corpus, model: "Model", processes: Processes) -> None:
    """Write EXAMPLES_FILE, and beside it any files of the teacher's states."""
    from editbuild.capture.completions import Completions
    from editbuild.capture.prompt_writing import written_prompts
    from editbuild.traces.dataset import obstacle, prepare, require_on_tokens
    from editbuild.traces.written import add_written, prompts_missing

    recipe, traces, checkpoint = corpus.recipe, corpus.traces, model.checkpoint
    context = checkpoint.text_config.max_position_embeddings
    if missing := prompts_missing(recipe, traces):
        add_written(traces, written_prompts(recipe, model.runner, missing, processes, work.scratch))
    dataset = prepare(recipe, traces, checkpoint.tokenizer, context)
    cause = obstacle(dataset, recipe)  # known before any completion is written
    if cause and len(traces.written) < missing:
        cause = f"the model wrote only {len(traces.written)} usable prompts, so give more as traces; {cause}"
    if cause:
        raise InputError(cause)

    if traces.has_prompts or recipe.write.entry.learns_from_teacher_text:
        writer = Completions(recipe, model.runner, processes, work.scratch, context)
        dataset = prepare(recipe, traces, checkpoint.tokenizer, context, writer)
        for path in writer.state_files:
            shutil.copyfile(path, work.out / path.name)
    require_on_tokens(dataset)
    inputs = corpus.inputs | {"model_files": model.file_hashes}
    header = ExamplesHeader(inputs=inputs, model=model.describe(), dataset=dataset.info)
    save_tensors(work.out / EXAMPLES_FILE, Examples.kind, dataset.arrays(), header.model_dump())
