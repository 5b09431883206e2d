"""The PyTorch module that computes feature vectors from one or more layers of a backbone.

Validation, evaluation, gallery search and ONNX export all use it. When several feature vectors
(descriptors) are requested, the layers that they have in common run only once.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from faceprobe.errors import require
from faceprobe.inference.descriptors import ALL_SITES, Descriptor
from faceprobe.models.activation_building import build_activation
from faceprobe.models.backbones.base import Backbone
from faceprobe.storage.digests import compute_digest


@dataclass(frozen=True)
class _ExecutionPlan:
    """The sequence of backbone modules (stages) to run to compute one descriptor's feature vector.

    Attributes:
        descriptor_index: The descriptor's index in the network's output.
        stages: The names of the backbone modules, in execution order.
        stage_digests: For each stage, a hash of its name and its replacement activations. Plans
            whose lists start with the same hashes share the computation of those stages.
        activations: Maps the name of an activation module in the backbone to its replacement.
    """

    descriptor_index: int
    stages: list[str]
    stage_digests: list[str]
    activations: dict[str, nn.Module]


class DescriptorNetwork(nn.Module):
    """Wraps `backbone` to map (B, size, size, 3) uint8 RGB images to feature vectors.

    Each of `descriptors` selects a backbone layer and its post-processing, and produces one (B, D)
    float32 tensor.
    """

    def __init__(self, backbone: Backbone, descriptors: Sequence[Descriptor]) -> None:
        super().__init__()
        self.backbone, self.descriptors = backbone, list(descriptors)
        self.plans = [self._build_plan(index, item) for index, item in enumerate(descriptors)]
        self.replacement_activations = nn.ModuleList(
            module for plan in self.plans for module in plan.activations.values()
        )

    def forward(
        self, inputs: Tensor, mirrored_inputs: Tensor | None = None, skipped_stage_count: int = 0
    ) -> list[Tensor]:
        """Return one (B, D) float32 tensor of feature vectors for each of `self.descriptors`.

        Args:
            inputs: (B, size, size, 3) uint8 RGB images, or the precomputed output of the backbone's
                first `skipped_stage_count` layers.
            mirrored_inputs: The precomputed output of those layers for the horizontally flipped
                images. If None, `inputs` is flipped when a descriptor needs it.
            skipped_stage_count: The number of leading backbone layers to skip, because they have
                already been applied to `inputs`.
        """
        outputs = self._sum_view_outputs(inputs, mirrored_inputs, skipped_stage_count)
        return [
            descriptor.finalize_features(outputs[index])
            for index, descriptor in enumerate(self.descriptors)
        ]

    def _sum_view_outputs(
        self, inputs: Tensor, mirrored_inputs: Tensor | None, depth: int
    ) -> dict[int, Tensor]:
        """Return each descriptor's layer output, plus the flipped image's if it has `mirror`."""
        plans = [plan for plan in self.plans if self.descriptors[plan.descriptor_index].mirror]
        if not plans:
            return dict(self._run_plans(inputs, depth, self.plans))
        flipped = inputs.flip(2) if mirrored_inputs is None else mirrored_inputs
        if len(plans) == len(self.plans) and torch.compiler.is_exporting():
            # With both views in one batch, the exporter traces the backbone once instead of twice.
            stacked = self._run_plans(torch.cat([inputs, flipped]), depth, plans)
            return {index: output.unflatten(0, (2, -1)).sum(0) for index, output in stacked}
        outputs = dict(self._run_plans(inputs, depth, self.plans))
        for index, output in self._run_plans(flipped, depth, plans):
            outputs[index] = outputs[index] + output
        return outputs

    def _build_plan(self, index: int, descriptor: Descriptor) -> _ExecutionPlan:
        backbone, specs = self.backbone, dict(descriptor.activations)
        stages = backbone.list_stages(descriptor.layer)
        executed = backbone.get_modules_until(descriptor.layer) if specs else set()
        if default_spec := specs.pop(ALL_SITES, None):
            sites = backbone.select_default_sites(executed, f"The descriptor '{descriptor.name}'")
            specs = dict.fromkeys(sites, default_spec) | specs
        for site in specs:
            backbone.get_module(site, "activation site")  # This raises for an unknown site.
            require(
                site in executed,
                f"In the descriptor '{descriptor.name}', the activation {site} runs after its "
                f"layer {stages[-1]}, so replacing it cannot affect the features. Remove {site} "
                "from the descriptor's `activations`, or set `layer` to a later layer.",
            )

        def compute_stage_digest(stage: str) -> str:
            layer = backbone.get_containing_layer(stage)
            fingerprints = {
                site: spec.compute_fingerprint()
                for site, spec in specs.items()
                if backbone.get_containing_layer(site) == layer
            }
            return compute_digest(stage, fingerprints)

        modules = {site: build_activation(spec, backbone, site) for site, spec in specs.items()}
        return _ExecutionPlan(index, stages, list(map(compute_stage_digest, stages)), modules)

    def _run_plans(
        self, inputs: Tensor, depth: int, plans: list[_ExecutionPlan]
    ) -> Iterator[tuple[int, Tensor]]:
        """Run the backbone layers that each of `plans` lists, and yield (descriptor index, output).

        All `plans` have the same first `depth` layers, and `inputs` is the output of those layers.
        Later layers that several plans have in common also run only once.
        """
        branches = defaultdict(list)
        for plan in plans:
            if len(plan.stages) == depth:
                yield plan.descriptor_index, inputs.to(torch.float32, copy=True)
            else:
                branches[plan.stage_digests[depth]].append(plan)
        for branch in branches.values():
            first, end = branch[0], depth + 1
            while all(
                len(plan.stages) > end and plan.stage_digests[end] == first.stage_digests[end]
                for plan in branch
            ):
                end += 1
            with ExitStack() as stack:
                for site, module in first.activations.items():
                    native = self.backbone.replace_activation(site, module)
                    stack.callback(self.backbone.replace_activation, site, native)
                # Activations may overwrite their input, which the other branches need.
                branch_inputs = inputs.clone() if len(branches) > 1 else inputs
                outputs = self.backbone.run_stages(branch_inputs, first.stages[depth:end])
            yield from self._run_plans(outputs, end, branch)
