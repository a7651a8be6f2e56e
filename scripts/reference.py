"""Write the reference of the commands and of the config keys: python scripts/reference.py"""

import inspect
import json
import re
from html import escape
from pathlib import Path

import typer

from torchbucket.cli._main import app
from torchbucket.recipes import config_schema

FOLDER = Path(__file__).parent.parent / "docs" / "reference"
NOTICE = "<!-- scripts/reference.py writes this page from the source. -->"
KINDS = {"string": "text", "integer": "whole number", "boolean": "true or false", "object": "table"}
# Each title's table, and the one whose keys it shares and does not repeat.
TABLES = {
    "`[model]`": ("ModelSection", None),
    "`[model.args]` for bilstm": ("BiLstmArguments", None),
    "`[model.args]` for huggingface": ("HuggingFaceArguments", None),
    "`[model.args]` for causal-lm": ("ModelArguments", None),
    "`[optimizer]`": ("OptimizerSection", None),
    "`[[optimizer.groups]]`": ("GroupSection", None),
    "`[scheduler]`": ("SchedulerSection", None),
    "`[store]`": ("StoreSection", None),
    "Every `[tasks.NAME]`": ("TaskSection", None),
    "image-classification": ("ImageTaskSection", "TaskSection"),
    "text-classification": ("TextClassSection", "TaskSection"),
    "causal-lm": ("CausalSection", "TaskSection"),
    "The `sources.NAME` of causal-lm": ("Source", None),
    "The other language recipes": ("LanguageSection", "TaskSection"),
    "tagging and named-entities": ("TaggingSection", "LanguageSection"),
    "named-entities": ("EntitySection", "TaggingSection"),
    "A function of your own": ("OwnTaskSection", "TaskSection"),
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", "\\|") for c in row) + " |" for row in lines)


def as_text(text):
    """Help is plain text, in which Markdown must see no emphasis."""
    return escape(text, quote=False).replace("*", "\\*").replace("[", "(").replace("]", ")")


def row_of(parameter):
    if parameter.param_type_name == "argument":
        return [f"`{parameter.name.upper()}`", as_text(parameter.help)]
    flags = ", ".join(f"`{flag}`" for flag in (*parameter.opts, *parameter.secondary_opts))
    default = "" if parameter.default in (None, False, "") else f" (default: {parameter.default})"
    return [flags, as_text(parameter.help + default)]


def commands():
    parts = ["`torchbucket COMMAND --help` shows the same. A command exits with 1 on an error."]
    for name, command in typer.main.get_command(app).commands.items():
        shown = [each for each in command.params if not each.hidden]
        arguments = [
            ("{}" if each.required else "[{}]").format(each.name.upper()) + "..." * (each.nargs < 0)
            for each in shown
            if each.param_type_name == "argument"
        ]
        usage = " ".join(["torchbucket", name, *["[OPTIONS]"] * bool(shown), *arguments])
        parts += [f"## {name}", f"```text\n{usage}\n```", as_text(inspect.cleandoc(command.help))]
        parts += [table(["Argument", "Meaning"], map(row_of, shown))] * bool(shown)
    return "Commands", parts


def kind_of(entry):
    if "anyOf" in entry:
        return ", or ".join(dict.fromkeys(map(kind_of, entry["anyOf"])))
    if choices := entry.get("enum") or [entry[key] for key in entry.keys() & {"const"}]:
        return ", ".join(f"`{json.dumps(choice)}`" for choice in choices)
    kind = entry.get("type", "object")
    return "a list" if kind == "array" else KINDS.get(kind, kind)


def keys_of(section, shared=()):
    def default_of(key, entry):
        if key in section.get("required", ()):
            return "Required"
        return f"`{json.dumps(entry['default'])}`" if "default" in entry else ""

    rows = [
        [f"`{key}`", kind_of(entry), default_of(key, entry), entry["description"]]
        for key, entry in section["properties"].items()
        if key not in shared
    ]
    text = table(["Key", "Value", "Default", "Meaning"], rows)
    return re.sub(r"(?<=\. )None\b", "Leaving it out", text)


def config_keys():
    schema = config_schema()
    parts = [
        "[Training from a config file](../config.md) shows these keys at work, and how to give "
        "an editor their JSON schema.",
        "## The top of the file",
        keys_of(schema),
    ]
    for title, (name, above) in TABLES.items():
        shared = schema["$defs"][above]["properties"] if above else ()
        parts += [f"## {title}", keys_of(schema["$defs"][name], shared)]
    return "Config keys", parts


def pages():
    made = {"commands.md": commands(), "config-keys.md": config_keys()}
    return {
        FOLDER / name: "\n\n".join([f"# {title}", NOTICE, *parts]) + "\n"
        for name, (title, parts) in made.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
