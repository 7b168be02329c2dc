"""Reading a Jinja chat template, such as Kimi-Linear's or the user's, from a checkpoint's files."""

from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from .settings_files import read_settings, read_text

TEMPLATE_FILE = "chat_template.jinja"
JSON_TEMPLATE_FILE = "chat_template.json"  # Older processors saved their template under this name.
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"


def read_template(path: Path) -> str:
    """Read a template from a `.jinja` file or from chat_template.json."""
    template = read_settings(path).get("chat_template") if path.suffix == ".json" else read_text(path)
    return check_template(template, path)


def check_template(template: object, path: Path) -> str:
    """Return a template that came from this file, or raise unless it is valid Jinja."""
    if not isinstance(template, str) or not template.strip():
        raise ValueError(f"{path} holds no chat template")
    try:
        render_jinja_template([], chat_template=template)
    except Exception as error:
        raise ValueError(f"{path} holds a chat template that is not valid Jinja: {error}") from error
    return template
