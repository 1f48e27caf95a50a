"""The model card. It is made from the summary alone, and names no file, path, image or token."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_daod.core.files import write_text
from hf_daod.reporting import facts
from hf_daod.reporting.upload import CARD

# All that Markdown, HTML or the Hub's formulas could act on. An underscore inside a word has no effect.
_MARKUP = re.compile(r"[\\`*{}\[\]<>#|~$&@:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _literal(value: object) -> str:
    """Character references stay text in tables and headings too, where backslashes and code spans don't always."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", _one_line(str(value)))


def _results(summary: dict[str, Any]) -> list[EvalResult]:
    before = "_before_adaptation" if "target" in summary["data"] else "_before_training"
    return [
        EvalResult(
            task_type="object-detection",
            # The Hub accepts only what could be a repository's id.
            dataset_type=re.sub(r"[^\w./-]", "-", summary["data"]["val"]["name"], flags=re.ASCII) or "local",
            dataset_name=_one_line(summary["data"]["val"]["name"]),
            metric_type=metric.lower() + suffix,
            metric_name=metric + suffix.replace("_", " "),
            metric_value=round(float(scores[metric]), 2),
        )
        for moment, suffix in (("after", ""), ("before", before))
        if (scores := summary["scores"][moment])
        for metric in ("AP50", "AP")
    ]


def _roles_learnt(summary: dict[str, Any]) -> list[str]:
    """The data that shaped the export. A given detector that is exported unchanged has seen none."""
    if summary["selection"]["is_source"]:
        return ["source"] if summary["base_model"]["kind"] == "backbone" else []
    return [role for role in summary["data"] if not role.startswith("val")]


def _metadata(summary: dict[str, Any]) -> str:
    base, kind = summary["base_model"], summary["detector"]["model_type"]
    trained_on = (summary["data"][role]["name"] for role in _roles_learnt(summary))
    return ModelCardData(
        library_name="transformers",
        pipeline_tag="object-detection",
        tags=[kind, "hf_daod", summary["recipe"]] + ["domain-adaptation"] * facts.is_adapted(summary),
        base_model=base["name"] if base["kind"] == "hub" else None,
        datasets=sorted({name for name in trained_on if "/" in name}) or None,  # a folder's name has no slash
        model_name=f"{kind.replace('_', '-')}-{summary['recipe']}",
        eval_results=_results(summary) or None,
    ).to_yaml(line_break="\n")


def write_card(summary: dict[str, Any], folder: Path) -> None:
    """Write README.md in a model's folder."""
    templates = Environment(
        loader=PackageLoader("hf_daod.reporting", "."),
        undefined=StrictUndefined,
        finalize=_literal,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    body = templates.get_template("card.md.jinja").render(summary=summary, facts=facts)
    write_text(folder / CARD, f"---\n{_metadata(summary)}\n---\n\n{body}")
