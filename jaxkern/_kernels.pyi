"""The compiled extension. A build with JAXKERN_CUDA=OFF does not have it."""

architectures: str
"""The GPU architectures built, comma-separated: "sm_90a"."""

cuda_version: int
"""The toolkit that built the kernels: 13000 for CUDA 13.0."""

def driver_version() -> int:
    """The newest CUDA that the driver supports, or 0 with no driver. Creates no context."""

def handlers() -> dict[str, object]:
    """Capsules of the typed FFI handlers, by custom call name."""

def attention_forward_workspace() -> int:
    """Bytes of scratch memory for the forward pass."""

def attention_backward_workspace(
    batch: int, queries: int, keys: int, heads: int, key_heads: int, head_size: int, value_size: int
) -> int:
    """Bytes of scratch memory for the backward pass, given one device's shapes."""
