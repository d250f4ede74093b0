"""A build's written adapters, loaded through PEFT onto its model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from editbuild.adapters import folder
from editbuild.adapters.manifest import Manifest
from editbuild.adapters.verify import checkpoint_mismatch, verify
from editbuild.errors import CheckFailed, InputError
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.hub import locate
from editbuild.models.weights import Weights, borrowed


@dataclass(frozen=True)
class Arms:
    weights: Weights
    peft: Any

    @contextmanager
    def using(self, arm: str) -> Iterator[None]:
        """`edit` or `control`; any other name gives the plain model."""
        if arm in self.peft.peft_config:
            self.peft.set_adapter(arm, inference_mode=True)
            yield
        else:
            with self.peft.disable_adapter():
                yield


@contextmanager
def load_arms(build: Path, manifest: Manifest, model: Any, tokenizer: Any, dtype: str) -> Iterator[Arms]:
    """`model` is None for the build's own, a folder or Hub id, or a loaded model, which is left as it was."""
    if problems := verify(build).problems:  # PEFT would only warn about a missing key
        raise CheckFailed(problems[0])
    source = folder.read_source(build)
    name, revision = (source.model, source.revision) if source else (manifest.model.name, manifest.recipe.revision)
    if isinstance(model, str | Path):
        name, revision, model = str(model), None, None
    place = None if model is not None and tokenizer is not None else locate(name, revision, weights=model is None)
    checkpoint = Checkpoint(place, model, tokenizer)
    if cause := checkpoint_mismatch(build, manifest, checkpoint):
        raise InputError(f"{build} was not built for this model: {cause}")
    from peft import PeftModel

    weights = Weights(checkpoint, dtype, manifest.recipe.capture.memory_gb)
    with ExitStack() as stack:
        stack.enter_context(borrowed(weights.model))
        peft = PeftModel.from_pretrained(weights.model, build / "edit", adapter_name="edit")
        stack.callback(peft.unload)
        peft.load_adapter(build / "control", adapter_name="control")
        yield Arms(weights, peft)
