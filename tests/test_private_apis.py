"""Private library APIs are confined to three modules, and still work as those modules expect."""

import ast
import tomllib
from argparse import ArgumentParser
from itertools import chain
from textwrap import dedent
from unittest.mock import Mock

import pytest
import torch
from hydra import version
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from packaging.requirements import Requirement
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from faceprobe import hydra_internals, torch_internals
from faceprobe.training import lightning_internals
from tests.helpers import REPOSITORY_ROOT

SOURCE_ROOT = REPOSITORY_ROOT / "src/faceprobe"
INTERNALS_BY_DISTRIBUTION = {
    "torch": "torch_internals.py",
    "hydra-core": "hydra_internals.py",
    "pytorch-lightning": "training/lightning_internals.py",
}
NAMED_TUPLE_API = {"_fields", "_make", "_replace", "_asdict"}

requires_onednn = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="needs a PyTorch that was built with oneDNN"
)


class TestTorchInternals:
    def test_batch_norm_is_the_base_class_of_exactly_the_batch_norms(self):
        for norm_class in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
            assert issubclass(norm_class, torch_internals.BatchNorm)
        assert not issubclass(nn.InstanceNorm2d, torch_internals.BatchNorm)

    def test_allocated_bytes_are_in_shared_memory(self):
        tensor = torch_internals.allocate_shared_bytes(24)
        assert (tensor.shape, tensor.dtype, tensor.is_shared()) == ((24,), torch.uint8, True)

    def test_an_excluded_parameter_is_not_synchronized(self, tmp_path, monkeypatch):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch_internals.exclude_from_ddp(module := nn.Linear(2, 2), ["bias"])
        torch.distributed.init_process_group(
            "gloo", f"file://{tmp_path}/store", rank=0, world_size=1
        )
        try:
            assert nn.parallel.DistributedDataParallel(module).parameters_to_ignore == {"bias"}
        finally:
            torch.distributed.destroy_process_group()

    def test_the_recompile_limit_is_raised(self):
        compiled = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True, dynamic=False)
        with torch_internals.raise_recompile_limit():
            assert [compiled(torch.zeros(size)).sum() for size in range(10)] == list(range(10))

    @requires_onednn
    def test_onednn_linear_matches_the_matrix_product(self):
        x, weight = torch.randn(5, 7), torch.randn(6, 7)
        torch.testing.assert_close(torch_internals.run_onednn_linear(x, weight), x @ weight.T)

    @requires_onednn
    @pytest.mark.parametrize("activation", [None, nn.ReLU(), nn.ReLU6()])
    @torch.no_grad()
    def test_onednn_convolution_matches_the_unfused_modules(self, activation):
        torch.manual_seed(0)
        conv = nn.Conv2d(4, 6, 3, stride=2, padding=1, dilation=3, groups=2)
        x = 10 * torch.randn(2, 4, 12, 12).contiguous(memory_format=torch.channels_last)
        assert conv(x).max() > 6  # Otherwise ReLU6 would equal ReLU.
        assert torch_internals.can_fuse_activation(activation)
        packed_weight = torch_internals.pack_onednn_weight(conv, x.shape)
        actual = torch_internals.run_onednn_convolution(x, conv, packed_weight, activation)
        torch.testing.assert_close(actual, (activation or nn.Identity())(conv(x)))


class TestHydraInternals:
    def test_create_hydra_searches_all_directories_and_restores_the_global_state(self, tmp_path):
        def get_global_state():
            return GlobalHydra.instance().hydra, HydraConfig.instance().cfg, version.getbase()

        (tmp_path / "custom.yaml").write_text("value: 1")
        previous_state = get_global_state()
        with hydra_internals.create_hydra("task", [tmp_path]) as hydra:
            assert isinstance(hydra, hydra_internals.Hydra)
            assert "vgg_mini" in hydra.config_loader.get_group_options("backbone")
            config = hydra.compose_config("custom", ["value=2"], RunMode.RUN)
        assert (config.value, config.hydra.job.name) == (2, "task")
        assert get_global_state() == previous_state

    def test_the_parser_accepts_hydras_flags_and_argparse_is_restored(self):
        check_help = ArgumentParser._check_help
        arguments = hydra_internals.build_hydra_parser().parse_args(["-m", "-cd", "custom", "a=1"])
        assert arguments.multirun
        assert (arguments.config_dir, arguments.overrides) == ("custom", ["a=1"])
        assert ArgumentParser._check_help is check_help


class ThreeBatchModule(LightningModule):
    """Trains on three batches per epoch, and records the steps at which it validates."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.validation_steps = []

    def train_dataloader(self):
        return DataLoader([1.0, 2.0, 3.0])

    def val_dataloader(self):
        return DataLoader([0.0])

    def training_step(self, batch):
        self.log("value", batch.mean(), on_step=False, on_epoch=True, logger=True)
        return self.weight * batch.mean()

    def validation_step(self, batch):
        self.validation_steps.append(self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit_two_epochs(trainer_options=None, **hooks):
    """Return a trained `ThreeBatchModule`. Each hook is called with the trainer."""
    callbacks = [
        LambdaCallback(**{name: lambda trainer, *_, hook=hook: hook(trainer)})
        for name, hook in hooks.items()
    ]
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=2,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=callbacks,
        **{"logger": False} | (trainer_options or {}),
    )
    trainer.fit(module := ThreeBatchModule())
    return module


def record_in_hook(hook_name, function, **trainer_options):
    """Return the results of `function(trainer)` at each call of a hook during two epochs."""
    results = []
    fit_two_epochs(
        trainer_options, **{hook_name: lambda trainer: results.append(function(trainer))}
    )
    return results


class TestLightningInternals:
    def test_srun_environment_skips_the_check_of_the_task_count(self, monkeypatch):
        monkeypatch.setenv("SLURM_NTASKS", "2")
        monkeypatch.delenv("SLURM_NTASKS_PER_NODE", raising=False)
        with pytest.raises(RuntimeError, match="ntasks-per-node"):
            SLURMEnvironment()
        lightning_internals.SrunEnvironment()

    def test_is_logged_step_follows_log_every_n_steps(self):
        is_logged_step = lightning_internals.is_logged_step
        results = record_in_hook("on_train_batch_start", is_logged_step, log_every_n_steps=2)
        assert results == [False, True] * 3

    def test_pending_epoch_metrics_have_the_last_step_and_the_epoch_mean(self):
        results = record_in_hook(
            "on_train_epoch_end", lightning_internals.get_pending_epoch_metrics
        )
        assert results == [(2, {"value": 2}), (5, {"value": 2})]

    @pytest.mark.parametrize("hook_name", ["on_train_batch_end", "on_validation_epoch_end"])
    def test_log_scalars_has_the_effect_of_log_dict(self, hook_name):
        def record_metrics(log):
            def log_step(trainer):
                log(trainer, {"logged": torch.tensor(float(trainer.global_step))}, prog_bar=True)

            logger = Mock(spec=Logger)
            options = {"logger": logger, "log_every_n_steps": 2}
            trainer = fit_two_epochs(options, **{hook_name: log_step}).trainer
            rows = logger.log_metrics.call_args_list
            assert sum("logged" in row.kwargs["metrics"] for row in rows) >= 2
            return rows, trainer.callback_metrics, trainer.progress_bar_metrics

        def log_dict(trainer, values, prog_bar):
            trainer.lightning_module.log_dict(values, prog_bar)

        assert record_metrics(lightning_internals.log_scalars) == record_metrics(log_dict)

    def test_next_epoch_index_counts_completed_epochs(self):
        results = record_in_hook("on_train_epoch_start", lightning_internals.get_next_epoch_index)
        assert results == [0, 1]

    def test_completed_batches_are_counted_within_the_epoch(self):
        count = lightning_internals.count_completed_batches
        assert record_in_hook("on_validation_start", count, val_check_interval=1) == [1, 2, 3] * 2

    @pytest.mark.parametrize(
        "options", [{"check_val_every_n_epoch": 5}, {"val_check_interval": {"hours": 1}}]
    )
    def test_scheduled_validation_overrides_the_interval(self, options):
        assert fit_two_epochs(options).validation_steps == []
        schedule = lightning_internals.schedule_validation_now
        assert fit_two_epochs(options, on_train_batch_end=schedule).validation_steps[0] == 1

    def test_one_more_validation_runs_after_the_last_epoch(self):
        module = fit_two_epochs(on_train_end=lightning_internals.run_validation)
        assert module.validation_steps == [3, 6, 6]

    @pytest.mark.parametrize(("initial", "expected"), [("popen", "spawn"), ("fork", "fork")])
    def test_the_start_method_is_replaced_unless_it_forks(self, initial, expected):
        lightning_internals.set_start_method(strategy := DDPStrategy(start_method=initial), "spawn")
        trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, logger=False)
        assert trainer.strategy.launcher._start_method == expected

    def test_an_uncounted_batch_is_hidden_from_the_saved_state_and_then_restored(self):
        def get_ready_count(trainer):
            return trainer.fit_loop.state_dict()["epoch_loop.batch_progress"]["total"]["ready"]

        def get_ready_counts(trainer):
            with lightning_internals.uncount_current_batch(trainer):
                hidden_count = get_ready_count(trainer)
            return hidden_count, get_ready_count(trainer)

        results = record_in_hook("on_train_batch_start", get_ready_counts)
        assert results == [(index, index + 1) for index in range(6)]

    @pytest.mark.parametrize("start_method", ["popen", "spawn"])
    def test_the_launchers_processes_are_killed(self, start_method):
        strategy = DDPStrategy(start_method=start_method)
        trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, logger=False)
        trainer.strategy.launcher.procs.append(process := Mock())
        lightning_internals.kill_spawned_processes(trainer)
        process.kill.assert_called_once_with()


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_API


def is_project_module(name):
    return name.partition(".")[0] == "faceprobe"


def iter_defined_names(tree):
    """Yield the names that a module defines at module level, in a class, or on `self` or `cls`."""
    for node in ast.walk(tree):
        match node:
            case ast.Module(body=body) | ast.ClassDef(body=body):
                for statement in body:
                    match statement:
                        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                            yield name
                        case ast.Assign(targets=[ast.Name(id=name)]):
                            yield name
                        case ast.AnnAssign(target=ast.Name(id=name)):
                            yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), ctx=ast.Store(), attr=name):
                yield name


def iter_library_imports(tree):
    """Yield the line number, dotted path and local name of each import from a library."""
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                prefix = ""
            case ast.ImportFrom(level=0):
                prefix = f"{node.module}."
            case _:
                continue
        for alias in node.names:
            if not is_project_module(path := prefix + alias.name):
                yield node.lineno, path, alias.asname or alias.name.partition(".")[0]


def iter_attribute_accesses(tree):
    """Yield the line number, owner expression and name of each access, including by `getattr`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name):
                yield node.lineno, owner, name
            case ast.Call(
                func=ast.Name(id="getattr" | "setattr" | "hasattr" | "delattr"),
                args=[owner, ast.Constant(value=str(name)), *_],
            ):
                yield node.lineno, owner, name


def iter_methods(tree):
    """Yield the methods of subclasses, except those that a decorator such as a validator calls."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.bases:
            for method in node.body:
                if isinstance(method, ast.FunctionDef):
                    decorators = set(map(ast.unparse, method.decorator_list))
                    if decorators <= {"staticmethod", "classmethod", "property", "override"}:
                        yield method


def find_private_api_uses(sources):
    """Return `path:line: name` for each private library name in `sources`, a text by path.

    Types are unknown, so a private attribute counts as a library's if it is reached from an
    imported library name, or if none of the sources defines it. A private method counts as an
    override of a library's if the sources never use it, other than through `super()`.
    """
    trees = {path: ast.parse(text) for path, text in sources.items()}
    defined_names = {name for tree in trees.values() for name in iter_defined_names(tree)}
    accesses = {path: list(iter_attribute_accesses(tree)) for path, tree in trees.items()}
    used_names = {
        name
        for _, owner, name in chain.from_iterable(accesses.values())
        if is_private(name) and ast.unparse(owner) != "super()"
    }
    uses = set()
    for path, tree in trees.items():
        library_names = set()
        for line, import_path, local_name in iter_library_imports(tree):
            library_names.add(local_name)
            uses |= {(path, line, name) for name in import_path.split(".") if is_private(name)}
        for line, owner, name in accesses[path]:
            if is_private(name):
                is_from_library = ast.unparse(owner).partition(".")[0] in library_names
                if is_from_library or name not in defined_names:
                    uses.add((path, line, name))
        for method in iter_methods(tree):
            if is_private(method.name) and method.name not in used_names:
                uses.add((path, method.lineno, method.name))
    return [f"{path}:{line}: {name}" for path, line, name in sorted(uses)]


def test_only_the_internals_modules_use_private_library_names():
    sources = {
        path.relative_to(SOURCE_ROOT).as_posix(): path.read_text(encoding="utf-8")
        for path in SOURCE_ROOT.rglob("*.py")
    }
    for path in INTERNALS_BY_DISTRIBUTION.values():
        del sources[path]
    assert find_private_api_uses(sources) == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch._dynamo", "1: _dynamo"),
        ("from hydra._internal.utils import get_args_parser", "1: _internal"),
        ("from torch.nn.modules.batchnorm import _BatchNorm as Base", "1: _BatchNorm"),
        ("trainer.fit_loop._combined_loader = None", "1: _combined_loader"),
        ("class Network(Module):\n    def run(self): return self._modules", "2: _modules"),
        ("getattr(trainer, '_results', None)", "1: _results"),
        ("import os\ndef _exit(): os._exit(1)", "2: _exit"),
        ("class Conv(Conv2d):\n    def _forward(self): super()._forward()", "2: _forward"),
    ],
)
def test_a_planted_private_api_use_is_detected(source, expected):
    assert find_private_api_uses({"a.py": source}) == [f"a.py:{expected}"]


def test_project_names_dunders_and_the_named_tuple_api_are_allowed():
    definitions = """
        class Config(Base):
            _context: int
            def _update(self):
                self._count = 1
            @model_validator(mode="after")
            def _validate(self): ...
    """
    uses = """
        from faceprobe.config import _DEFAULTS
        config._update(config._context, config._count, config.__class__)
        box._replace(**box._asdict()), Box._fields
    """
    assert find_private_api_uses({"a.py": dedent(definitions), "b.py": dedent(uses)}) == []


@pytest.mark.parametrize("distribution", INTERNALS_BY_DISTRIBUTION)
def test_pyproject_caps_the_version_of_the_library(distribution):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    specifiers = {item.name: item.specifier for item in map(Requirement, project["dependencies"])}
    assert {"<", "<=", "==", "~="} & {clause.operator for clause in specifiers[distribution]}
