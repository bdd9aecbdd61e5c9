"""The private ATen operators that have fast kernels, and the parameters that those kernels rely on."""

import functools

import torch

from paceline._torch.probe import PrivateApi

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
ATTENTION_BACKWARD = "_scaled_dot_product_flash_attention_for_cpu_backward"
INDEX_PUT = "_index_put_impl_"
LOG_SOFTMAX = "_log_softmax"
LOG_SOFTMAX_BACKWARD = "_log_softmax_backward_data"
SAFE_SOFTMAX = "_safe_softmax"
SOFTMAX_BACKWARD = "_softmax_backward_data"

_PARAMETERS = {
    ATTENTION: "query key value dropout_p is_causal attn_mask scale",
    ATTENTION_BACKWARD: "grad_out query key value out logsumexp dropout_p is_causal attn_mask scale",
    INDEX_PUT: "self indices values accumulate unsafe",
    LOG_SOFTMAX: "self dim half_to_float",
    LOG_SOFTMAX_BACKWARD: "grad_output output dim input_dtype",
    SAFE_SOFTMAX: "self dim dtype",
    SOFTMAX_BACKWARD: "grad_output output dim input_dtype",
}


def _check_parameters(name: str) -> None:
    schema = getattr(torch.ops.aten, name).default._schema
    if [argument.name for argument in schema.arguments] != _PARAMETERS[name].split():
        raise TypeError(f"it is now {schema}")


PRIVATE_OPERATORS = {
    name: PrivateApi(f"The fast kernel for aten::{name}", probe=functools.partial(_check_parameters, name))
    for name in _PARAMETERS
}


def is_as_expected(name: str) -> bool:
    """Whether an operator is public, or else still exists with the parameters that we know."""
    return name not in PRIVATE_OPERATORS or PRIVATE_OPERATORS[name].is_available
