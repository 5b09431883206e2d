"""For each setting, a change that must alter a job's behaviour or be refused by name."""

from typing import NamedTuple


class Case(NamedTuple):
    """One change of a setting.

    Attributes:
        change: The overrides that change it, separated by spaces.
        context: Overrides for both jobs, if the effect needs other data than the baseline's.
        spy: For a setting that must not alter results, the callable that it controls, as
            `IMPORT_PATH` if it decides whether that is called or as `IMPORT_PATH:KEYWORD`.
    """

    change: str
    context: str = ""
    spy: str = ""


_PHOTOS = "dataset=folder dataset.root=photos crop=none backbone=vgg_mini"
BASELINES = {
    "classify": f"{_PHOTOS} pipelines=[deep_rbf,pca_dct_nn] dimensions=[4] repeats=2",
    "dashboard": "",
    "evaluate": f"{_PHOTOS} protocol=spread",
    "export": "backbone=vgg_mini",
    "identify": _PHOTOS,
    "index": f"{_PHOTOS} gallery=outputs/new.db",
    "inspect": "dataset=folder dataset.root=photos crop=none",
    "pack": "dataset=folder dataset.root=photos crop=none file=outputs/train.rec",
    "list": "output_dir=runs",
    "report": "runs=runs/sweep",
    "retrieve": f"{_PHOTOS} descriptors=[embedding]",
    "search": "gallery=gallery.db query=photos/ann/0.png",
    "train": f"{_PHOTOS} trainer.max_epochs=1 trainer.precision=32-true batch_size=4 "
    "trainer.num_sanity_val_steps=0",
    "verify": f"{_PHOTOS} pairs=pairs.csv",
}
_ONE_CYCLE = "scheduler._target_=torch.optim.lr_scheduler.OneCycleLR scheduler.max_lr=0.01"
# Further baselines, each with the prefixes of the settings whose effect depends on it.
VARIANTS = [
    ("classify", "pipelines=[pca_nn]", ("false_accept_rate", "dct_", "spreads", "centres")),
    ("classify", "pipelines=[pixels_rbf] dimensions=[80]", ("dimensions", "precision", "mirror")),
    ("classify", "training_images=[2]", ("split.train",)),
    ("classify", "dataset=manifest dataset.root=split.csv", ("split.train",)),
    ("retrieve", "dataset=manifest dataset.root=split.csv", ("scored_split",)),
    (
        "retrieve",
        "descriptors=[pixels]",
        ("activation.name", "precision", "backbone.output", "mirror"),
    ),
    ("search", "query=null person=ann", ("k",)),
    (
        "train",
        _ONE_CYCLE,
        ("optimizer.lr", "optimizer.head_lr", "optimizer.layer_", "optimizer.mo"),
    ),
    ("train", "head=arcface batch_size=2 backbone.freeze_until=pool5", ("head.m", "head.s")),
    ("train", "split.test=0.34", ("split.validate_on",)),
    ("train", "head=rbf", ("head.centres", "head.s")),
    ("train", "optimizer.weight_decay=0", ("optimizer.no_decay",)),
]

_MISSING_DATA = "dataset.root=null"
_TRAINER = "pytorch_lightning.Trainer.__init__"
_PUBLISH = "faceprobe.commands.dashboard.publish_workspace"
_WEIGHTS = "backbone.weights=weights.pt"
_SMALL = "backbone=small activation=native"
_WANDB = "logger=wandb"
# A boolean or a number without a case is negated, incremented or halved.
CASES = {
    "activation._target_": Case("activation._target_=torch.nn.Tanh"),
    "activation.name": Case("activation=sigmoid"),
    "activation.sites": Case("activation.sites=[relu6]"),
    "augment.name": Case("augment=flip"),
    "augment.transforms": Case("augment.transforms.x._target_=albumentations.VerticalFlip"),
    "backbone": Case("backbone=mobilefacenet", "~crop dataset.crop=none"),
    "backbone._target_": Case("backbone._target_=parts.build_network", "activation=native"),
    "backbone.batch_norm": Case("backbone.batch_norm=frozen"),
    "backbone.channels_last": Case("backbone.channels_last=false", spy="torch.nn.Conv2d.forward"),
    "backbone.freeze_until": Case("backbone.freeze_until=pool5"),
    "backbone.name": Case("backbone=small", "activation=native"),
    "backbone.output": Case("backbone.output=fc6"),
    "backbone.preprocessing.aligned": Case(
        "backbone.preprocessing.aligned=true", "~crop ++dataset.crop=none"
    ),
    "backbone.preprocessing.channels": Case("backbone.preprocessing.channels=bgr"),
    "backbone.preprocessing.deviation": Case("backbone.preprocessing.deviation=30"),
    "backbone.preprocessing.mean": Case("backbone.preprocessing.mean=20"),
    "backbone.weights": Case(_WEIGHTS, _SMALL),
    "baseline": Case("baseline=sigmoid"),
    "cache_dir": Case("cache_dir=outputs/cache"),
    "cache_limit_gb": Case("cache_limit_gb=0", "cache_dir=outputs/cache"),
    "callbacks": Case("callbacks=ema"),
    "centres": Case("centres=[class_means]"),
    "checkpoint": Case("checkpoint=runs/trained"),
    "checkpoints.every_seconds": Case(
        "checkpoints.every_seconds=0",
        "checkpoints.keep=false trainer.max_epochs=2",
        "pytorch_lightning.Trainer.save_checkpoint",
    ),
    "checkpoints.mode": Case(
        "checkpoints.mode=max", "trainer.max_epochs=2 checkpoints.monitor=val_loss"
    ),
    "checkpoints.monitor": Case(
        "checkpoints.monitor=epoch", "trainer.max_epochs=2 checkpoints.mode=max"
    ),
    "columns": Case("columns=[parameters]"),
    "command": Case("command=other"),
    "compile": Case("compile=true", spy="faceprobe.training.step._get_compiled_step"),
    "crop.choose": Case("crop.choose=largest"),
    "crop.method": Case("crop=yunet"),
    "data_dir": Case("data_dir=data", _MISSING_DATA),
    "dataset.crop": Case("dataset.crop=none", "~crop"),
    "dataset.cropped": Case("dataset.cropped=true"),
    "dataset.download": Case(
        "dataset.download={url:none,checksum:none,filename:none}", _MISSING_DATA
    ),
    "dataset.duplicates": Case("dataset.duplicates=keep"),
    "dataset.exclude": Case("dataset.exclude=ann"),
    "dataset.layout": Case("dataset.layout=synthetic"),
    "dataset.max_left_out": Case("dataset.max_left_out=0"),
    "dataset.min_images": Case("dataset.min_images=7"),
    "dataset.name": Case("dataset.name=other"),
    "dataset.obtain": Case("dataset.obtain=Ask", _MISSING_DATA),
    "dataset.pattern": Case("dataset.pattern=(?P<identity>[a-z]{3})/.*"),
    "dataset.people": Case("dataset.people=[other]"),
    "dataset.person_level": Case("dataset.person_level=2"),
    "dataset.pooling_weights": Case("dataset.pooling_weights=[magnitude]"),
    "dataset.queries_per_person": Case("dataset.queries_per_person=1"),
    "dataset.root": Case("dataset.root=data/folder"),
    "dataset.source": Case("dataset.source._target_=parts.build_network"),
    "dataset.synthetic": Case("dataset.synthetic.seed=1"),
    "datasets": Case("datasets.att.min_images=2"),
    "dct_fractions": Case("dct_fractions=[0.25]"),
    "degradations": Case("degradations=[blur:2]"),
    "descriptor.layer": Case("descriptor.layer=fc6"),
    "descriptor.name": Case("descriptor=pool5"),
    "descriptors": Case("descriptors=[pool5]"),
    "device": Case("device=cuda"),
    "dimensions": Case("dimensions=[1]"),
    "display_names": Case("display_names.relu=Plain"),
    "disjoint_from": Case("disjoint_from=[four_pairs.csv]"),
    "distance": Case("distance=l1"),
    "distances": Case("distances=[l1]"),
    "false_accept_rate": Case("false_accept_rate=0.2"),
    "false_accept_rates": Case("false_accept_rates=[0.5]"),
    "file": Case("file=outputs/other.onnx"),
    "forget": Case("forget=photos/bob"),
    "gallery": Case("gallery=outputs/other.db"),
    "gpu_ranking": Case(
        "gpu_ranking=true", spy="faceprobe.matching.tensor_ranking.compute_row_statistics"
    ),
    "group_by": Case("group_by=[seed]"),
    "head._target_": Case("head._target_=faceprobe.models.heads.margin.CosFaceHead"),
    "head.centres": Case("head.centres=all"),
    "head.label_smoothing": Case("head.label_smoothing=0.2"),
    "head.name": Case("head=arcface"),
    "head.sample_rate": Case("head.sample_rate=0.5"),
    "head.sigma": Case("head.sigma=1"),
    "head.spread": Case("head.spread=dmax"),
    "illumination.method": Case("illumination=tan_triggs"),
    "image_format": Case("image_format=png"),
    "include_trained": Case("include_trained=true"),
    "jpeg_quality": Case("jpeg_quality=50"),
    "ks": Case("ks=[2]"),
    "logger._target_": Case("logger=tensorboard"),
    "logger.entity": Case("logger.entity=team", _WANDB, "wandb.init:entity"),
    "logger.images": Case("logger.images=true", "logger=wandb logger._target_=parts.ImageLogger"),
    "logger.mode": Case("logger.mode=disabled", _WANDB, "wandb.init:mode"),
    "logger.project": Case("logger.project=other", _WANDB, "wandb.init:project"),
    "logger.tags": Case("logger.tags=[a]", _WANDB, "wandb.init:tags"),
    "metric": Case("metric=anmrr"),
    "mirror": Case("mirror=true"),
    "model_dir": Case("model_dir=models", "crop=yunet"),
    "module": Case("module._target_=parts.DoubledLoss"),
    "name": Case("name=other"),
    "named": Case("named=false"),
    "optimized_metric": Case("optimized_metric=other"),
    "optimizer._target_": Case("optimizer._target_=torch.optim.RMSprop"),
    "optimizer.layer_decay": Case("optimizer.layer_decay=0.5"),
    "optimizer.name": Case("optimizer=adamw"),
    "optimizer.no_decay": Case("optimizer.no_decay=[bias]"),
    "output_dir": Case("output_dir=outputs/other"),
    "pairs": Case("pairs=other_pairs.csv"),
    "person": Case("person=ann"),
    "pipelines": Case("pipelines=[pca_nn]"),
    "precision": Case("precision=bfloat16"),
    "preload": Case("preload=true", spy="faceprobe.training.datamodule.upload_arrays"),
    "protocol._target_": Case("protocol._target_=parts.DoubledSpread"),
    "protocol.name": Case("protocol=doubled_spread"),
    "query": Case("query=photos/bob/0.png"),
    "rows": Case("rows=[sigmoid]"),
    "runs": Case("runs=runs/trained"),
    "sampler.drop_last": Case("sampler.drop_last=true", "batch_size=5"),
    "sampler.images_per_person": Case("sampler.images_per_person=2"),
    "sampler.name": Case("sampler=balanced"),
    "scheduler._target_": Case("scheduler._target_=faceprobe.training.schedulers.StepSchedule"),
    "scheduler.interval": Case("scheduler.interval=epoch"),
    "scheduler.monitor": Case("scheduler.monitor=val_loss"),
    "scheduler.name": Case("scheduler=cosine"),
    "scheduler.warmup": Case("scheduler.warmup=0.9"),
    "scored_split": Case("scored_split=train"),
    "sigmas": Case("sigmas=[1]"),
    "split.fold": Case("split.fold=1"),
    "split.folds": Case("split.folds=3"),
    "split.held_out": Case("split.held_out=0.3"),
    "split.test": Case("split.test=0.34"),
    "split.validate_on": Case("split.validate_on=test"),
    "splits": Case("splits=[test]", "dataset=manifest dataset.root=split.csv"),
    "spreads": Case("spreads=[dmax]"),
    "subgroup": Case("subgroup=sex"),
    "threshold": Case("threshold=1.5"),
    "trainer.accelerator": Case("trainer.accelerator=cuda"),
    "trainer.devices": Case("trainer.devices=2", spy=f"{_TRAINER}:devices"),
    "trainer.enable_model_summary": Case(
        "trainer.enable_model_summary=true", spy=f"{_TRAINER}:enable_model_summary"
    ),
    "trainer.enable_progress_bar": Case(
        "trainer.enable_progress_bar=true", spy=f"{_TRAINER}:enable_progress_bar"
    ),
    "trainer.log_every_n_steps": Case("trainer.log_every_n_steps=1"),
    "trainer.num_sanity_val_steps": Case("trainer.num_sanity_val_steps=-1"),
    "trainer.precision": Case("trainer.precision=bf16-mixed"),
    "training_images": Case("training_images=[2]"),
    "workers": Case(
        "workers=1", "augment=light", "torch.utils.data.DataLoader.__init__:num_workers"
    ),
}
# By (command, setting), where a command needs another case.
COMMAND_CASES = {
    ("search", "model_dir"): Case(
        "model_dir=models", spy="faceprobe.commands.search.Gallery:model_dir"
    ),
    ("search", "backbone.weights"): Case(_WEIGHTS),
    ("pack", "file"): Case("file=outputs/other.rec"),
    ("pack", "overwrite"): Case("overwrite=true", "file=existing.rec"),
    ("export", "model_dir"): Case("model_dir=models", "backbone=mobilefacenet"),
    ("export", "cache_dir"): Case("cache_dir=outputs/cache", f"{_SMALL} {_WEIGHTS}"),
    ("export", "cache_limit_gb"): Case(
        "cache_limit_gb=0", f"{_SMALL} {_WEIGHTS} cache_dir=outputs/cache"
    ),
    ("export", "backbone.preprocessing.aligned"): Case("backbone.preprocessing.aligned=true"),
    ("verify", "data_dir"): Case("data_dir=data", f"{_MISSING_DATA} dataset=cfp pairs=null"),
    ("dashboard", "logger.mode"): Case("logger.mode=online", spy=_PUBLISH),
    ("dashboard", "logger.entity"): Case("logger.entity=team", "logger.mode=online", _PUBLISH),
}
# The settings whose effect needs several jobs, with their tests.
TESTED_ELSEWHERE = {
    "*.same_as": "tests/runs/test_same_as.py",
    **dict.fromkeys(["tuning", "max_seeds", "margin"], "tests/commands/test_compare.py"),
    "dataset.paper_counts": "tests/reporting/test_published.py",
}
# A script can give every command the same directories, including these that read none of them.
_DIRECTORY_KEYS = {"data_dir", "model_dir", "cache_dir", "cache_limit_gb"}
ACCEPTED_UNREAD = {
    "report": _DIRECTORY_KEYS | {"output_dir"},
    "dashboard": _DIRECTORY_KEYS,
    **dict.fromkeys(["index", "search", "export"], frozenset(["data_dir"])),
}
