"""Apply an operator to a loaded model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from editbuild.errors import InputError
from editbuild.models.families import family_of
from editbuild.survey.operators import Operator, apply


@contextmanager
def suppress(
    model: Any,
    operator: Operator,
    axes: Mapping[int, torch.Tensor],
    centres: Mapping[int, torch.Tensor] | None = None,
    mask: Callable[[torch.Tensor], torch.Tensor] | None = None,
    units: Mapping[int, float] | None = None,
) -> Iterator[None]:
    """Within the block, every forward pass applies `operator`, cached generation included.

    Mappings are by site: `k` is the stream after `k` layers, so 0 is the embedding. States are measured from
    `centres`, and thresholds are multiples of `units`. `mask` maps the ids of a pass [batch, tokens] to the positions
    that may move. The first position, where models park their attention, never moves.
    """
    text = model.get_submodule(family_of(model.config.to_dict()).text_path)
    sites = [*text.layers, text.norm]
    if any(not 0 <= site < len(sites) for site in axes):
        raise InputError(f"sites run from 0 to {len(sites) - 1}")
    seen: dict[str, torch.Tensor] = {}

    def edit(site: int, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        states, tokens = args[0].float(), slice(-args[0].shape[1], None)  # late layers may see only the last tokens
        allowed = (seen["positions"] > 0).expand(len(states), -1)
        if mask is not None:
            if "ids" not in seen:
                raise InputError("a mask needs input_ids, not inputs_embeds")
            allowed = allowed & mask(seen["ids"])
        axis = torch.nn.functional.normalize(axes[site].to(states), dim=0)
        centred = states - centres[site].to(states) if centres else states
        moved = apply(
            operator.rescaled(units[site]) if units else operator, centred, axis, allowed[:, tokens].to(states.device)
        )
        return (states + (moved - centred)).to(args[0].dtype), *args[1:]

    def see_positions(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen["positions"] = kwargs["position_ids"] if "position_ids" in kwargs else args[1]

    with ExitStack() as stack:
        stack.enter_context(text.embed_tokens.register_forward_pre_hook(lambda _, args: seen.update(ids=args[0])))
        stack.enter_context(text.rotary_emb.register_forward_pre_hook(see_positions, with_kwargs=True))
        for site in axes:
            stack.enter_context(sites[site].register_forward_pre_hook(partial(edit, site)))
        yield
