"""Find conversations in a table's rows, and render them with the model's chat template."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ptqflow.data.files.text import read_text
from ptqflow.data.model_config import tokenizer_config
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.utils.errors import InputError, brief, listing

TEMPLATE = "chat_template.jinja"
# The columns that may hold a conversation, in order of preference.
CHAT_COLUMNS = (("messages",), ("conversations",), ("conversation",), ("prompt", "completion"))
# ShareGPT's names for the roles.
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant"}
ROLES |= {"bard": "assistant", "observation": "tool"}
PLAIN_ROLES = ("system", "user", "assistant", "tool")
# Matches a text that is really a conversation in JSON. Such a text is refused.
SERIALIZED = re.compile(
    r"""\s*(\[\s*)?\{\s*["'](messages|conversations?|role|from|content)["']\s*:"""
)
# Templates mark the assistant's turns with transformers' {% generation %} tag. Plain Jinja lacks
# the tag, and it adds no text, so `_compile` replaces it with {% if true %}.
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# Templates that print today's date get this fixed date, so that results are reproducible.
TODAY = datetime.date(2025, 1, 1)


class Conversation(NamedTuple):
    row: dict[str, Any]
    # The keys of the row that hold its turns.
    columns: list[str]


def conversation_columns(path: Path, rows: list[dict[str, Any]]) -> list[str]:
    """Return the columns that make up a conversation, or [] for a table of plain texts."""
    names = list(rows[0])
    chats = [name for name in names if any(_is_turns(row[name]) for row in rows)]
    if known := next((columns for columns in CHAT_COLUMNS if set(columns) <= set(chats)), None):
        return list(known)
    if "text" in names and "text" not in chats:
        return []
    if len(chats) > 1:
        cure = "Name the one for the model `messages`."
        raise InputError(f"{path} has conversations in {listing(map(repr, chats))}.\n{cure}")
    if not chats and "instruction" in names and {"output", "response"} & set(names):
        return [n for n in ("instruction", "input", "context", "output", "response") if n in names]
    return chats


class ChatTemplate:
    def __init__(self, config: ModelConfig, tokenizer: str | None) -> None:
        """Look for the template beside the tokenizer.json at `tokenizer`, then beside the model."""
        settings = tokenizer_config.read_settings(config, tokenizer)
        self._tokens = tokenizer_config.special_tokens(settings)
        file = tokenizer_config.find_beside(config, TEMPLATE, tokenizer)
        stated = read_text(file) if file else settings.get("chat_template")
        stated = stated or config.read("chat_template.json").get("chat_template")
        if isinstance(stated, list):
            stated = {e.get("name"): e.get("template") for e in stated if isinstance(e, dict)}
        sources = dict(stated) if isinstance(stated, dict) else {"default": stated}
        if file and (other := config.find("additional_chat_templates/tool_use.jinja")):
            sources["tool_use"] = read_text(other)
        if not isinstance(sources.get("default"), str):
            cause = f"The data holds conversations, and {config} has no default chat template"
            raise InputError(f"{cause}.\nPut its {TEMPLATE} beside it, or give plain texts.")
        used = (name for name in ("default", "tool_use") if name in sources)
        self._templates = {name: _compile(str(sources[name])) for name in used}

    def render(self, conversation: Conversation) -> str:
        messages, row = _messages(*conversation), conversation.row
        variables = {key: _parsed(row, key, list) for key in ("tools", "documents")}
        variables |= _parsed(row, "chat_template_kwargs", dict) or {}
        name = "tool_use" if variables["tools"] and "tool_use" in self._templates else "default"
        defaults = self._tokens | {"add_generation_prompt": False}
        try:
            text = self._templates[name].render(defaults | variables | {"messages": messages})
        except Exception as error:  # A template's expressions can raise anything.
            cause = f"the model's chat template refuses it: {brief(error, 160)}"
            raise InputError(f"{cause}\nCorrect the roles or their order.") from error
        # Check that the first user turn was rendered. Templates skip unknown roles and keys.
        asked = (m.get("content", "") for m in messages if m["role"] == "user")
        if not text.strip() or next(asked, "").strip() not in text:
            cure = "Apply the template yourself, and give the texts in a column `text`."
            raise InputError(f"the model's chat template leaves out the user's message.\n{cure}")
        return text


def _messages(row: dict[str, Any], columns: list[str]) -> list[dict[str, Any]]:
    values = [row[name] or "" for name in columns]
    if columns[0] == "instruction" and all(isinstance(value, str) for value in values):
        # The Alpaca format: an instruction, its input, and the answer.
        request = {"role": "user", "content": "\n\n".join(filter(None, values[:-1]))}
        values = [[request, {"role": "assistant", "content": values[-1]}]]
    if not all(isinstance(value, list) for value in values):
        cure = "Keep conversations and plain texts in separate files."
        raise InputError(f"{listing(map(repr, columns))} holds no conversation.\n{cure}")
    messages = [_message(turn) for turns in values for turn in turns]
    has_system = any(message["role"] == "system" for message in messages)
    if isinstance(row.get("system"), str) and row["system"] and not has_system:
        messages.insert(0, {"role": "system", "content": row["system"]})
    return messages


def _is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _message(turn: Any) -> dict[str, Any]:
    if not _is_turns([turn]):
        raise InputError("a turn of the conversation has no role.\nGive each a role and a content.")
    message = {key: value for key, value in turn.items() if value is not None}
    role = str(turn.get("role") or turn.get("from")).lower()
    role = ROLES.get(role, role)
    if "role" not in message and role not in PLAIN_ROLES:
        cure = f"Valid values: {listing([*PLAIN_ROLES, 'human', 'gpt'], 6)}."
        raise InputError(f"a turn is from {role!r}, which chat templates do not know.\n{cure}")
    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        with contextlib.suppress(LookupError, TypeError):  # Some part is not a text.
            content = "".join(part["text"] for part in content)
    if isinstance(content, str):
        message["content"] = content
    elif content is not None or "tool_calls" not in message:
        cause = "a turn of the conversation holds something other than text"
        raise InputError(f"{cause}.\nGive each turn a text as its content.")
    return message | {"role": role}


def _parsed(row: Mapping[str, Any], key: str, kind: type) -> Any:
    """Read a value that data sets often store as a JSON string."""
    value = row.get(key) or None
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if value and not isinstance(value, kind):
        raise InputError(f"the conversation's {key} is not a {kind.__name__}.\nMend or remove it.")
    return value or None


def _compile(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": _raise, "strftime_now": TODAY.strftime}
    source = GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], source)
    try:
        return sandbox.from_string(source)
    except TemplateError as error:
        cause = f"The model's chat template is not valid: {brief(error, 120)}"
        raise InputError(f"{cause}\nCopy it from the model's repository, or give texts.") from error


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
