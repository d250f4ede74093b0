"""The markers of each template family."""

from editbuild.recipe.keys import Markers

PRESETS = [
    Markers(  # Gemma 4
        thought_open="<|channel>thought\n",
        thought_close="<channel|>",
        call_open="<|tool_call>",
        call_close="<tool_call|>",
        string_delimiter='<|"|>',
        end_turn="<turn|>",
    ),
    Markers(  # Qwen and other ChatML
        thought_open="<think>\n",
        thought_close="</think>",
        call_open="<tool_call>",
        call_close="</tool_call>",
        end_turn="<|im_end|>",
    ),
    Markers(end_turn="<end_of_turn>"),  # Gemma 1 to 3
    Markers(call_open="<|python_tag|>", end_turn="<|eot_id|>"),  # Llama 3
    Markers(thought_open="[THINK]", thought_close="[/THINK]", call_open="[TOOL_CALLS]"),  # Mistral
]


def resolve_markers(template: str, eos: str | None, overrides: Markers) -> Markers:
    """Every preset marker that the template writes, under the recipe's own."""
    found = {"end_turn": eos}
    for preset in reversed(PRESETS):
        found |= {name: text for name, text in preset.model_dump().items() if text and text.strip() in template}
        if preset.thought_close and preset.thought_close in template:  # it may only strip thoughts, and open none
            found["thought_open"] = preset.thought_open
    return Markers(**found | overrides.model_dump(exclude_none=True))
