"""The GPU of the tests: a real one, or the test device if CKPTFAST_TEST_DRIVER names its driver.

``GPU`` is its device type, and ``gpu`` stands for ``torch.cuda``. Importing this registers the test
device, which changes ``torch.accelerator`` for the whole process.
"""

import os

import torch

SIMULATED = "CKPTFAST_TEST_DRIVER" in os.environ
if SIMULATED:
    from tests.support.gpu.backend import NAME as GPU
else:
    GPU = "cuda"
gpu = torch.get_device_module(GPU)
