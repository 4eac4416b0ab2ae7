"""A stand-in accelerator, so that a machine with no GPU runs the code that CUDA does.

torch knows it as the device `standin`, with the backend `standin_ccl`. abreast knows nothing of it.
A process cannot be rid of it again, so only ranks and commands load it, and never pytest itself.

It has none of CUDA's concurrency: work is done when it is launched, on whichever stream.
"""

DEVICE, BACKEND = "standin", "standin_ccl"


def load():
    """Make it this process's accelerator. That must come before the first backward pass."""
    from stand_in import backend, device, kernels

    device.register()
    kernels.register()
    backend.register()
