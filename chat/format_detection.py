"""Telling a template of a checkpoint's own from one that only stands for K3's built-in format."""

import functools
from typing import Any

from .chat_format import CLOSE, END_OF_MESSAGE, OPEN, SEP, render_prompt
from .jinja_format import PROBE_ANSWER, PROBE_QUESTION, render_template
from .messages import Message
from .options import ALIASES, ChatOptions

K3_MARKERS = (OPEN, CLOSE, SEP, END_OF_MESSAGE)
# K3's format is built in, but TRL looks for these Jinja tags before it asks for `assistant_masks`.
STUB_TEMPLATE = "{% generation %}{% endgeneration %}{{ raise_exception('Use the tokenizer.apply_chat_template') }}"

_PROBE_SYSTEM = {"role": "system", "content": "A rule"}
_PROBE_TOOL = {"function": {"name": "f"}, "type": "function"}
# A copy of K3's format must give the built-in prompt for each of these chats, with these options.
_PROBES: list[tuple[list[Message], dict[str, Any]]] = [
    ([PROBE_QUESTION], {}),
    ([PROBE_QUESTION], {"thinking": False}),
    ([PROBE_QUESTION], {"tools": [_PROBE_TOOL]}),
    ([_PROBE_SYSTEM, PROBE_QUESTION, PROBE_ANSWER | {"reasoning_content": "A thought"}, PROBE_QUESTION], {}),
]


def writes_k3_markers(template: str) -> bool:
    return template == STUB_TEMPLATE or all(marker in template for marker in K3_MARKERS)


@functools.lru_cache(maxsize=16)
def is_k3_format(template: str) -> bool:
    """Tell whether a stored template only stands for the built-in format, as a third party's copy of it does."""
    if template == STUB_TEMPLATE:
        return True
    for messages, options in _PROBES:
        segments = render_prompt(messages, ChatOptions(add_generation_prompt=True, **options))
        aliases = {alias: options[name] for alias, name in ALIASES.items() if name in options}
        try:
            text, _ = render_template(template, messages, {"add_generation_prompt": True, **options, **aliases})
        except ValueError:  # The built-in format takes this chat, so a template that refuses it is another.
            return False
        if text != "".join(segment.text for segment in segments):
            return False
    return True


def adopt_templates(stored: str | dict[str, str] | None) -> str | dict[str, str] | None:
    """Return a checkpoint's own templates, or the stub if they are only copies of the built-in format."""
    if not stored:
        return None
    if isinstance(stored, str):
        template = stored.removeprefix("\ufeff")  # transformers leaves a file's byte order mark in its template.
        return STUB_TEMPLATE if is_k3_format(template) else template
    templates = {name: template.removeprefix("\ufeff") for name, template in stored.items()}
    return STUB_TEMPLATE if all(map(is_k3_format, templates.values())) else templates
