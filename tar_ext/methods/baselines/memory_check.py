"""The memory check of the methods that allocate dense [N, N] tensors."""

import psutil
import torch

from tar_ext.errors import InsufficientMemoryError


def check_available_memory(method_name: str, num_elements: int, device: torch.device) -> None:
    """Raises `InsufficientMemoryError` unless `num_elements` float32 values fit on `device`."""
    required_bytes = num_elements * torch.float32.itemsize
    if device.type == "cuda":
        available_bytes, _ = torch.cuda.mem_get_info(device)
    else:
        available_bytes = psutil.virtual_memory().available
    if required_bytes > available_bytes:
        raise InsufficientMemoryError(
            f"method {method_name!r} needs about {required_bytes / 1e9:,.1f} GB for this graph, "
            f"but {available_bytes / 1e9:,.1f} GB are available on {device}; choose another method"
        )
