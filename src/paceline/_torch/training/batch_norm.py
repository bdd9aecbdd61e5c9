"""What it takes to recognise batch norm layers, and to replace `torch.nn.functional.batch_norm`."""

from torch import Tensor, nn

from paceline._torch.probe import PrivateApi

BASE_CLASS = PrivateApi("Recognising custom batch norm layers", "torch.nn.modules.batchnorm:_BatchNorm")
PARAMETER_DICT = PrivateApi("Reading a layer's weight directly", probe=lambda: nn.Module()._parameters)
TRACE_RULES = PrivateApi(
    "Preparing torch.compile for global batch norm", "torch._dynamo.trace_rules:get_torch_obj_rule_map"
)

_PUBLIC_CLASSES = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.LazyBatchNorm1d,
    nn.LazyBatchNorm2d,
    nn.LazyBatchNorm3d,
    nn.SyncBatchNorm,
)


def is_batch_norm(module: nn.Module) -> bool:
    """Whether a module is one of PyTorch's batch norm layers, or is derived from one."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm if BASE_CLASS.is_available else _PUBLIC_CLASSES)


def index_of_layer(layers: list[nn.Module], weight: Tensor | None, running_mean: Tensor | None) -> int:
    """Where the first layer with these very tensors stands, or -1. No parametrization is computed."""
    is_direct = PARAMETER_DICT.is_available
    for index, layer in enumerate(layers):
        parameters = layer._parameters if is_direct else dict(layer.named_parameters(recurse=False))
        if parameters.get("weight") is weight and (
            running_mean is None or layer.running_mean is running_mean
        ):
            return index
    return -1


def freeze_compiler_rules() -> None:
    """Have `torch.compile` list PyTorch's functions now. Later it would take a replacement for one."""
    if TRACE_RULES.is_available:
        from torch._dynamo import trace_rules

        trace_rules.get_torch_obj_rule_map()
