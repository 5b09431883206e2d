"""Fills in and validates the settings specific to `faceprobe train`.

They cover the Lightning module, head, optimizer, scheduler, callbacks and Trainer.
"""

import inspect
import sys
from typing import Any

import torch
from pytorch_lightning import Trainer

from faceprobe.config.model_defaults import to_config_node
from faceprobe.config.nodes import ConfigGroups, ConfigNode, drop_null_values, get_parameter_names
from faceprobe.config.stored_model import StoredModel
from faceprobe.config.training_metrics import build_training_result_spec, list_benchmark_names
from faceprobe.errors import UserError, format_suggestion, require, require_choice
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.components import TARGET_KEY, drop_hydra_keys
from faceprobe.models.hardware import choose_device, has_fast_bfloat16
from faceprobe.models.heads.base import Head, get_head_class
from faceprobe.models.heads.margin import MarginHead
from faceprobe.resources import count_usable_cores
from faceprobe.runs.user_code import import_target
from faceprobe.training.module import FaceModule
from faceprobe.training.trainer import FIXED_ARGUMENTS

_PRECISION_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
_MAX_DEFAULT_WORKERS = 8


def resolve_training(
    config: ConfigNode, groups: ConfigGroups, meta_backbone: Backbone, stored: StoredModel | None
) -> None:
    """Fill in the training defaults in `config`, in place; raise `UserError` for a conflict.

    Args:
        config: The composed settings, with the backbone resolved.
        groups: The YAML file selected for each Hydra config group.
        meta_backbone: The backbone, possibly without weights. It provides the default learning
            rate.
        stored: The saved model that training starts from, such as a checkpoint, or None.
    """
    config["module"] = _resolve_module(config.get("module") or {}, groups)
    config["head"] = head = _resolve_head(config.get("head") or {}, groups, stored)
    head_class = get_head_class(import_target(head[TARGET_KEY]))
    if config["dropout"] is None:
        config["dropout"] = head_class.uses_dropout
    require(
        (config["sampler"].get("images_per_person") or 1) >= head_class.min_images_per_identity,
        f"head={head['name']} needs {head_class.min_images_per_identity} or more images of each "
        "identity in a batch. Add sampler=balanced.",
    )
    fold_count = config["split"].get("folds")
    require(
        not fold_count or config["split"].get("fold") is not None,
        f"split.folds={fold_count} needs split.fold, the index of the fold to validate on. To run "
        f"one job for each fold, add -m 'split.fold=range({fold_count})'.",
    )
    config["optimizer"] = _resolve_optimizer(
        config["optimizer"], groups, meta_backbone, head["name"]
    )
    config["scheduler"] = _resolve_scheduler(config.get("scheduler") or {}, groups)
    config["callbacks"] = _resolve_callbacks(config.get("callbacks") or {})
    config["trainer"] = trainer = _resolve_trainer(config["trainer"])
    augment = config.get("augment") or {}
    config["augment"] = augment | {"name": groups.resolve_name("augment", augment) or "none"}
    if config["workers"] is None:  # On a CPU the network needs all the cores.
        spare_core_count = 0 if trainer["accelerator"] == "cpu" else count_usable_cores() - 1
        config["workers"] = min(_MAX_DEFAULT_WORKERS, spare_core_count)
    _resolve_selection_metrics(config)


def _resolve_module(node: ConfigNode, groups: ConfigGroups) -> ConfigNode | None:
    """Return the `module` settings of a custom `FaceModule` subclass, or None for the default.

    Raises `UserError` if `module._target_` is not `FaceModule` or a subclass of it.
    """
    node = groups.resolve_component("module", node, groups.load_node("module", "default"))
    factory, options = import_target(node[TARGET_KEY]), node.keys() - {"name", TARGET_KEY}
    require(
        inspect.isclass(factory) and issubclass(factory, FaceModule),
        f"module.{TARGET_KEY}={node[TARGET_KEY]} must be a subclass of faceprobe.FaceModule.",
    )
    if factory is not FaceModule:
        return node
    require(
        not options,
        f"module={node['name']} takes no {', '.join(sorted(options))}. Remove those module "
        f"options, or set module.{TARGET_KEY} to a FaceModule subclass that accepts them.",
    )
    return None


def _resolve_head(node: ConfigNode, groups: ConfigGroups, stored: StoredModel | None) -> ConfigNode:
    if stored and stored.checkpoint and not groups.is_selected("head", node):
        default = to_config_node(stored.checkpoint.load_head_spec(groups.catalog))
    else:
        default = groups.load_node("head", "softmax")
    node = groups.resolve_component("head", node, default)
    if node.get("init") is not None and "init" not in get_parameter_names(node[TARGET_KEY]):
        require_choice("head.init", node["init"], ("class_means", "random"))
        head_class = get_head_class(import_target(node[TARGET_KEY]))
        require(
            head_class.fits != "every_epoch"
            and (node["init"] == "random" or head_class.fit is not Head.fit),
            f"head.init={node['init']} does not apply to head={node['name']}, which has no "
            "trainable class centers that can be initialized this way. Remove head.init.",
        )
    if node.get("sample_rate") is not None:
        _validate_sampled_head(node)
    return node


def _validate_sampled_head(node: ConfigNode) -> None:
    head_class = get_head_class(import_target(node[TARGET_KEY]))
    require(
        issubclass(head_class, MarginHead),
        f"head.sample_rate needs a margin head, such as arcface or a subclass of "
        f"faceprobe.MarginHead, not head={node['name']}.",
    )
    for name in ("forward", "loss"):
        require(
            getattr(head_class, name) is getattr(MarginHead, name),
            f"head={node['name']} overrides {name}, which needs the logits of all classes. For "
            "head.sample_rate, write its margin in apply_margin.",
        )


def _resolve_optimizer(
    node: ConfigNode, groups: ConfigGroups, meta_backbone: Backbone, head_name: str
) -> ConfigNode:
    node = groups.resolve_component("optimizer", node, groups.load_node("optimizer", "sgdm"))
    if node.get("lr") is None:
        factory = import_target(node[TARGET_KEY])
        is_sgd = inspect.isclass(factory) and issubclass(factory, torch.optim.SGD)
        node["lr"] = meta_backbone.get_learning_rate("sgdm" if is_sgd else "adamw", head_name)
    require(
        isinstance(node["lr"], int | float) and node["lr"] > 0,
        f"optimizer.lr must be a number above 0, not {node['lr']!r}.",
    )
    if node.get("head_lr") is None:
        node["head_lr"] = node["lr"]
    return {"no_decay": []} | node


def _resolve_scheduler(node: ConfigNode, groups: ConfigGroups) -> ConfigNode:
    node = groups.resolve_component("scheduler", node, groups.load_node("scheduler", "constant"))
    factory, parameters = import_target(node[TARGET_KEY]), get_parameter_names(node[TARGET_KEY])
    if "warmup" not in parameters:
        require(
            not node.pop("warmup", 0),
            f"scheduler={node['name']} has no warm-up. Remove scheduler.warmup, or use "
            "scheduler=cosine.",
        )
    if inspect.isclass(factory) and issubclass(factory, torch.optim.lr_scheduler.ReduceLROnPlateau):
        require(
            node.get("interval") != "step",
            "scheduler.interval=step does not apply to ReduceLROnPlateau, which steps after each "
            "validation. Remove scheduler.interval.",
        )
        node = {"monitor": "val_error"} | node
    else:
        require(
            not node.get("monitor"),
            f"scheduler.monitor is only for ReduceLROnPlateau, not for scheduler={node['name']}. "
            "Remove scheduler.monitor.",
        )
    return {"interval": "step" if "total_steps" in parameters else "epoch"} | node


def _resolve_callbacks(nodes: ConfigNode) -> ConfigNode:
    for name, node in drop_null_values(nodes).items():
        require(
            isinstance(node, dict) and TARGET_KEY in node,
            f"callbacks.{name} has no {TARGET_KEY}. Set callbacks.{name}.{TARGET_KEY} to the "
            "import path of a Lightning callback class, as in conf/callbacks/early_stopping.yaml.",
        )
    return {name: drop_hydra_keys(node) for name, node in drop_null_values(nodes).items()}


def get_default_training_metric(config: Any) -> str:
    """Return the name of the default metric for comparing epochs and training jobs.

    It is `val_error`. With `split.train=all` there is no validation set, so it is the verification
    accuracy on the first file in `pairs`, or `train_loss` if `pairs` is empty.
    """
    if config["split"].get("train") != "all" or config["split"].get("validate_on") == "test":
        return "val_error"
    names = list_benchmark_names(config)
    return f"{names[0]}/accuracy" if names else "train_loss"


def _resolve_selection_metrics(config: ConfigNode) -> None:
    """Fill in `optimized_metric`, `checkpoints.monitor` and `checkpoints.mode`, in place.

    The first is the metric that a sweeper optimizes. The other two select `best.ckpt`.
    """
    default, node = get_default_training_metric(config), config["checkpoints"]
    config["optimized_metric"] = config["optimized_metric"] or default
    # The epoch with the lowest training loss is not the best in any useful sense.
    is_on_test = config["split"].get("validate_on") == "test"
    node["monitor"] = monitor = node.get("monitor") or (
        None if default == "train_loss" or is_on_test else default
    )
    selectors = {"checkpoints": node, "scheduler": config["scheduler"]}
    selectors |= {f"callbacks.{name}": item for name, item in config["callbacks"].items()}
    for key, selector in selectors.items():
        require(
            not (is_on_test and selector.get("monitor")),
            f"{key}.monitor would make a choice on the locked test set, which `faceprobe compare` "
            "and split.validate_on=test score. Remove it, and tune trainer.max_epochs instead.",
        )
    monitors = {
        "optimized_metric": config["optimized_metric"],
        "checkpoints.monitor": monitor,
        "scheduler.monitor": config["scheduler"].get("monitor"),
    }
    for key, name in monitors.items():
        require(
            default == "val_error" or name not in ("val_error", "val_loss"),
            f"{key}={name} needs validation images, and split.train=all leaves none. Choose "
            "another metric, or set split.train to a fraction such as 0.9.",
        )
    if monitor and not node.get("mode"):
        spec = build_training_result_spec(config).get_metric(str(monitor)).spec
        require(
            spec.direction,
            f"checkpoints.monitor={monitor} is not a built-in metric. If your module or callback "
            "logs it, declare it in that class's metric_specs, or add checkpoints.mode=min or max.",
        )
        node["mode"] = "min" if spec.is_minimized else "max"


def _resolve_trainer(node: ConfigNode) -> ConfigNode:
    parameters = inspect.signature(Trainer.__init__).parameters
    for key, value in node.items():
        if key not in parameters:
            suggestion = format_suggestion(key, parameters)
            raise UserError(f"trainer.{key} is not an argument of Lightning's Trainer.{suggestion}")
        require(
            key not in ("logger", "callbacks"),
            f"trainer.{key} is not supported. Use the top-level setting {key} instead.",
        )
        require(
            value == FIXED_ARGUMENTS.get(key, value),
            f"trainer.{key} cannot be changed to {value}, because faceprobe's data loader "
            f"shuffles and shards the data itself. Remove trainer.{key}.",
        )
    epochs = node.get("max_epochs")
    require(
        epochs is None or (type(epochs) is int and (epochs >= 1 or epochs == -1)),
        f"trainer.max_epochs must be a positive integer, or -1 for no limit, not {epochs!r}.",
    )
    accelerator = str(node.get("accelerator", "auto"))
    require(
        ":" not in accelerator,
        f"trainer.accelerator={accelerator} cannot include a device index. To select GPU N, use "
        "trainer.accelerator=cuda trainer.devices=[N].",
    )
    device = choose_device(accelerator, setting="trainer.accelerator")
    precision = str(node.get("precision", "auto"))
    if precision == "auto":
        precision = "bf16-mixed" if has_fast_bfloat16(device) else "32-true"
    precision = _PRECISION_ALIASES.get(precision, precision)
    require_choice("trainer.precision", precision, _PRECISION_ALIASES.values())
    require(
        precision != "16-mixed" or device.type == "cuda",
        "trainer.precision=16-mixed needs a GPU. On a CPU, use bf16-mixed or 32-true.",
    )
    if node.get("enable_progress_bar") is None:  # A log file would keep every redraw.
        node = node | {"enable_progress_bar": sys.stdout.isatty() or "ipykernel" in sys.modules}
    return node | {"accelerator": device.type, "precision": precision}
