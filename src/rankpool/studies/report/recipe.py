"""How an experiment's networks were trained, in words, from the configs that its runs saved."""

from collections.abc import Mapping
from typing import Any

from rankpool.config.settings import Settings, fine_tunes, flatten, value_text
from rankpool.studies.analysis import Analysis
from rankpool.studies.plan import seeds_text
from rankpool.studies.records import Group
from rankpool.studies.report import prose
from rankpool.studies.report.markup import Table
from rankpool.studies.report.numbers import words

# A phrase for each setting that is in use. Its value fills the braces.
_ROWS = {
    "Data": {
        "data": "{}",
        "data.n_way": "{}-way",
        "data.n_shot": "{}-shot",
        "data.n_query": "{} queries in an episode",
        "data.class_split": "{} class split",
        "data.test_episodes": "{} test episodes",
        "data.image_size": "image size {}",
        "data.resize": "resized by {}",
    },
    "Network": {
        "model": "{}",
        "model.network": "{}",
        "model.network_options": "{}",
        "model.cosine_scale": "cosine scale {}",
        "model.full_context": "full context embeddings",
    },
    "Pooling options": {"model.pool_options": "{}"},
    "Optimizer": {"optimizer": "{}", "trainer.gradient_clip_val": "gradients clipped at {}"},
    "Learning rates": {
        "optimizer.lr": "{}",
        "model.backbone_lr": "{} for the backbone",
        "model.pool_lr": "{} for the pooling's parameters",
        "finetune.lr": "{} while fine-tuning",
        "finetune.pool_lr": "{} for the pooling while fine-tuning",
    },
    "Schedule": {"lr_scheduler": "{}"},
    "Length": {
        "trainer.max_epochs": "{} epochs",
        "data.train_batches": "{} steps in each",
        "trainer.limit_train_batches": "cut to limit_train_batches = {}",
        "trainer.max_steps": "{} steps at most",
        "finetune.start_epoch": "the first {} pretraining",
    },
    "Batch size": {
        "data.batch_size": "{}",
        "trainer.accumulate_grad_batches": "{} batches in a step",
    },
    "Augmentation": {
        "data.crop_padding": "random crops with {} pixels of padding",
        "data.flip": "horizontal flips",
        "data.quarter_turns": "quarter turns",
        "data.noise": "Gaussian noise (sd {})",
        "data.transform": "{}",
        "data.erase": "random erasing (probability {})",
        "data.mixup": "mixup (alpha {})",
        "data.cutmix": "CutMix (alpha {})",
    },
    "Loss": {
        "model.label_smoothing": "label smoothing {}",
        "model.class_weights": "{} class weights",
    },
    "Weights scored": {"model.ema": "their moving average (decay {})"},
}
_OTHERWISE = {"Schedule": "constant", "Augmentation": "none"}
_OFF = {"trainer.accumulate_grad_batches": 1, "trainer.max_steps": -1}
# These have phrases of their own, or do not change what is computed.
_UNSAID = ("class_path", "lr", "foreach", "fused", "capturable", "differentiable", "last_epoch")


def recipe_table(analysis: Analysis) -> Table:
    recipes = {arm: _recipe(g) for arm, g in analysis.chosen.items() if g.settings}
    rows = {name: prose.by_name({arm: own[name] for arm, own in recipes.items()}) for name in _ROWS}
    epochs = {
        arm: f"the best by validation {words(group.settings.get('model.select_by') or 'accuracy')}"
        for arm, group in analysis.chosen.items()
        if group.finished and "val" in group.finished[0].result
    }
    rows |= {
        "Epoch tested": prose.by_name(epochs),
        "Seeds": seeds_text(sorted({record.run.seed for record in analysis.records})),
        "Validation samples": ", ".join(prose.recorded(analysis, "val", "count")),
        "Test samples": ", ".join(prose.recorded(analysis, "test", "count")),
    }
    caption, header = f"How the runs on {prose.setting(analysis)} were made.", ["Setting", "Value"]
    return Table(caption, header, [[*row] for row in rows.items() if row[1]], header, wraps=True)


def _recipe(group: Group) -> dict[str, str]:
    settings = dict(group.settings)
    if settings.get("model.pool_lr") == "auto":  # only a run can tell what that came to
        settings["model.pool_lr"] = next((r.result.get("pool_lr") for r in group.finished), None)
    if not fine_tunes(settings):
        settings |= {"finetune.lr": None, "finetune.pool_lr": None}  # held in reserve

    def phrases(forms: Mapping[str, str]) -> str:
        values = {key: _value(settings, key) for key in forms}
        return ", ".join(forms[key].format(value) for key, value in values.items() if value)

    return {name: phrases(forms) or _OTHERWISE.get(name, "") for name, forms in _ROWS.items()}


def _value(settings: Settings, key: str) -> str:
    """Empty for a setting that is switched off, or that this run's version or classes lack."""
    if key in ("model", "data"):
        return _name(settings.get(f"{key}.class_path", ""))
    if key == "data.batch_size" and "data.n_way" in settings:
        return f"{settings.get(key)} episode(s)"
    if key in _OFF and settings.get(key) == _OFF[key]:
        return ""
    if key == "model.backbone_lr" and settings.get(key) == "auto":
        return "a tenth of that" * bool(settings.get("model.network_options.pretrained"))
    inner = {k.removeprefix(f"{key}."): v for k, v in settings.items() if k.startswith(f"{key}.")}
    value = inner or settings.get(key)
    # A rate of zero freezes what it is for.
    return _text(value) if value or (key.endswith("lr") and value == 0) else ""


def _text(value: Any) -> str:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return ", ".join(map(_text, value))
    if not isinstance(value, dict):
        return value_text(value)
    value = flatten(value)
    name = _name(value.get("class_path", ""))
    # A class has every default written out, whereas options are there because someone gave them.
    said = {k: v for k, v in value.items() if not name or (v and k not in _UNSAID)}
    arguments = ", ".join(f"{key}={_text(item)}" for key, item in said.items())
    return f"{name} ({arguments})" if name and arguments else name or arguments


def _name(class_path: str) -> str:
    return class_path.rpartition(".")[2]
